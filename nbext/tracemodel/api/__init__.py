"""The public classes and functions, as thin views of what the layers below work out.

`tracing` starts a trace. `trace` shows its run or loads a saved one, `call` shows one call of it,
`comparison` two runs, and `report` the outcome of its checks. `ending` is what the magic and the
command do with a finished trace.
"""
