"""Drawing a tensor.

`elements` reads any kind of tensor, `tiles` and `histogram` reduce it to what a screen can show,
and `viewer` holds the one on display.
"""
