"""The `tracemodel` command. Private.

Read in this order:

1. `main` has the parser, and the subcommands `run`, `show` and `diff`.
2. `script` runs a script as Python would, and tells when it has imported torch.
3. `traced` traces the script from then on, and at its end saves it and prints the verdict.

The first two import neither torch nor NumPy, since the script must be the first to do so.
"""
