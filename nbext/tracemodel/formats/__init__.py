"""Logs to and from disk: our format, the transformers debugger's and msprobe's. Private."""
