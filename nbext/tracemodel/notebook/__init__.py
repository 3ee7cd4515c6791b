"""The magic and the widgets: the only code that imports IPython. Private."""
