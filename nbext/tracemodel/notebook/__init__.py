"""The magic and the widgets: the only code that imports IPython. Private.

Read in this order:

1. `magic` is `%%tracemodel`. `cell` rewrites the cell so that IPython runs it within a trace.
2. `display` shows a trace or a comparison, as a widget and as a static copy, and a cell's progress.
3. `widget` has the two widgets. Each passes the front end's requests to one of the `services`.
"""
