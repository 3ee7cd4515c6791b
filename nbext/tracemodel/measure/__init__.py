"""Turns a live tensor into a fingerprint, a summary and perhaps a copy.

The `meter` is the way in. It takes odd layouts apart with `tensors`, gets `moments` from one of
the `kernels`, reaches an accelerator through `device` and `transit`, and asks the `budget` for
copies, which lie in `pages`. `torch_kernel` takes any tensor, `numba_kernel` is faster on the CPU,
and `triton_kernel` on CUDA.

A question that must leave no value in a log goes to `tensors`: `fingerprint_of`, or a `Probe`.
`norms` and `samples` are the cheaper way for the weights of a training loop.
"""
