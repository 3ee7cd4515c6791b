"""The requests of a trace's widget.

Start at `service`, which lists them and leaves the work to `tree_rows`, `tensor_rows` (with
`sorting`), `charts`, `tensor_requests` and `save_requests`. `scopes` puts zoomed calls beside a
trace, and `rank_service` serves a run of several ranks.
"""
