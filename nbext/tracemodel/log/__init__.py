"""What was recorded: append-only tables and the tensor store. Private.

`rows` defines what a `log` holds, with `forms` and `source`. The rows are packed in a `table` and
looked up by an `index`. Copies of tensors are in the `store`, which uses `packing` and `memory`.
`errors` and `progress` are here because every layer needs them.
"""
