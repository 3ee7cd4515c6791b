"""A package, so that its files can share one JupyterLab that stops after the last of them."""
