"""The requests of a comparison's widget, and its static copy.

Start at `service`. `paired_outline` is its tree, `differences` its heatmaps, and `static_html`
what shows without a kernel.
"""
