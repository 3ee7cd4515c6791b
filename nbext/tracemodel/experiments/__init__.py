"""Experiments on a recorded step. Each runs it through `replay.rerun`. Read it in this order.

`steps` chooses the step, and proves that it still runs as recorded. `patch` runs it under a new
trace with some tensors replaced.

`checks` runs the checks. Most change a part of the `inputs` and demand that another part of the
result stays: `runs` makes such a run, a `trials.Trial` judges two of them, `locate` finds the call
where they part, and `causes` says why. The checks themselves are in `batch`, `positions`,
`decoding`, `determinism`, `gradients` and `compiled`.
"""
