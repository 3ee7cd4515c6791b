"""Whether paired tensors agree.

`every_row` settles in bulk what fingerprints and shapes decide, and hands the rest to `one_row`, in
order. That gets the tensors from `reading`, and is stricter where `known_changes` expects an error.
"""
