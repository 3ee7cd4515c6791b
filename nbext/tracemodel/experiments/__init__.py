"""Experiments on a recorded step. Each runs it through `replay.rerun`.

`steps` chooses the step, and proves that it still runs as recorded. `patch` runs it under a new
trace with some tensors replaced.
"""
