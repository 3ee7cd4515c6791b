"""Answers the front end's requests: a widget's as they come, and a report's beforehand. Private.

Nothing here imports IPython or the public classes. A service is handed its trace or comparison.
`static/` is the front end itself, built from `widgets/src`.

1. `trace_service` and `comparison_service` answer in the terms of `protocol`. Their base, in
   `pages`, serves the tree. `tensor_table` lists the tensors, and `charts` plots them.
2. `pictures` draws a tensor: `elements` reads it, `axes` lays it out, and `labels` adds its tokens.
3. `causes` lists the findings and warnings. `curves` and `parameters` show a training loop.
4. `inspection` gives attention weights, caches and costs. `experiments` patches and checks.
"""
