"""A trace or a comparison as one HTML file, which needs no kernel and no network. Private.

The page is the widget's own front end. In place of a kernel it has what the services answered when
the report was made: `widgets/src/report` looks that up, and pages, sorts and filters its lists.

1. `page` puts the page together, and saves it.
2. `subjects` says what is asked about a trace and about a comparison, the most wanted first.
3. `calls` chooses the calls and records their rows of the tree, and `tensors` the pictures.
4. `transcript` takes down the answers until it is full. So the limit on size holds for any trace.
"""
