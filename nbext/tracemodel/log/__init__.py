"""What was recorded. It imports nothing else of ours.

`schema` and `forms` say what a `log` holds in its `table`s, and the `store` has its copies of
tensors. `index` derives the structure that analyses need. `loop` has the facts of one iteration of
a training loop, and `training` what lasts of them. `causes` has the facts about an exception. An
`eviction` drops calls, for a window. `wording` and `errors` are here since every layer has
something to tell the user.
"""
