"""`Call.program()` and `Call.export()`: a call as straight-line Python.

Read `graph` (the result), then `watching` (runs the call and sees its operators), `graphing` (what
each adds to the graph), `nodes` (which node is which tensor), `source`, `program` and `exporting`.
"""
