"""The logs of a run's ranks, taken together.

Start with `run`: a `Run` holds one log or many, and opens each when it is needed. The other files
matter only with several ranks. `digest` is what each rank saves about its findings, and `blame`
picks the causes among all the digests. `tensors` follows one tensor across the ranks, to make it
whole or to compare its copies. `conclusion` gives a comparison of ranks its verdict.
"""
