"""The magic and the widgets: the only code that imports IPython. Private.

Read in this order:

1. `magic` is `%%tracemodel`. `cell` rewrites the cell so that IPython runs it within a trace.
2. `display` shows a trace or a comparison, as a widget and as a static copy, and a cell's progress.
3. `widget` has the two widgets. Each passes the front end's requests to a service.
4. `trace_service` and `comparison_service` answer them, in the terms of `protocol`. They serve long
   lists with `pages`, whose `TreeService` is their base, and plot with `charts`.
5. `pictures` draws a tensor: `elements` reads it, `axes` lays it out, and `labels` adds its tokens.
6. `causes` lists the findings and warnings. `curves` and `parameters` show a training loop.

`static/` is built from `widgets/src`.
"""
