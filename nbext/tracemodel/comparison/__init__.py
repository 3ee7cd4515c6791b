"""Finds where two runs part.

Start with `conclusion.compare_sides`, which runs the stages in this order:

1. `pairs` pairs the calls of the two runs, by their paths or with `align`.
2. `rows` pairs their tensors, one row for each pair. Its `Outcome` is what later stages fill in.
   With `row=`, `batch` then cuts the candidate's tensors down to that row.
3. `cases` gathers what is known of each row, and `check` says whether its tensors agree. `plain`
   does so for other results, and `checksums` for tensors of which a dump has no more.
4. `locate` follows the first difference that matters back to the call that made it.
5. `explain` puts that divergence into words, and `padding` looks for its cause among the inputs.
   If there is none, `evidence` decides whether there is enough to say that the runs agree.

`sensitivity` comes afterwards, on request. It runs both models again, to rank the paired layers.

All of them use `side`, which is one run as arrays, and `metrics`, which measures the difference
between two tensors and says how much of it rounding explains. In the code, `ours` and `left`
belong to the reference, and `theirs` and `right` to the candidate.
"""
