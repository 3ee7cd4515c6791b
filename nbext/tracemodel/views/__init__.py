"""A log as the user reads it.

`tree` prunes the calls to rows, leaving open the `jumps` in magnitude. `text` prints those rows,
and `tables` makes the DataFrames. `tokens` labels the positions of a tensor, with the tokenizer
that `vocabulary` picks and the axes that `sequences` finds.
"""
