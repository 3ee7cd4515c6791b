"""Answers the front end's requests: a widget's as they come, and a report's beforehand. Private.

Nothing here imports IPython or the public classes. A service is handed its trace or comparison.
`static/` is the front end itself, built from `widgets/src`.

1. `trace_service` and `comparison_service` answer in the terms of `protocol`. Their base, in
   `pages`, serves the tree. `tensor_table` lists the tensors, and `charts` plots them.
2. `pictures` draws a tensor: `elements` reads it, `axes` lays it out, and `labels` adds its tokens.
3. `causes` lists the findings and warnings. `curves` and `parameters` show a training loop.
4. `inspection` gives attention weights, caches and costs. `experiments` patches and checks.

To add a request and a button for it:

1. Write a method that takes keywords and returns a dictionary, a `Binary` or a `Download`, and list
   it in `TraceService.handlers`. The message of a `TracemodelError` is shown as it is. If it runs
   the model, it first calls `require_idle()`.
2. Add its types to `TraceRequests` in `widgets/src/protocol.ts`.
3. Add an entry to an `<Actions>` list, as in `trace/Exports.tsx`, whose `run` calls `channel.ask`.
   For data to draw, use `useAnswer`, or `usePages` and `Table` for a long list.
4. A report has only the answers that `report/subjects.py` asked for. Ask there too, or hide the
   button where `channel.isReport`.
"""
