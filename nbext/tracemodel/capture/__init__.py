"""Fills a log while the user's code runs.

In the order of one call: `intercept` has patched torch, and for operators `ops` has pushed a mode.
They pass the call to `hooks`, whose first is the `recorder`. That finds the module's path with
`naming`, describes it once with `sites`, asks `options` whether to record it, finds its tensors
with `pytree`, the rest of its arguments with `texts`, and notes its `stacks`. `autograd` leaves
notes on a `tape` for the backward pass, and `view_gradients` mends what an in-place write does to
them. `methods` notes what a method such as `generate` returns, and `position` where a rank stands.
`errors` and `nonfinite` act when something goes wrong, and `modules` serves them all.

At an exception, `causes` searches the `scene` and the user's `source`: with `graphs` for a saved
tensor that was overwritten or freed, `cuts` for a loss without a graph, `ranges` for an index, and
`memory` for what filled a device.

Of a training loop, `training` puts together the `forwards` with their `modes`, the backward
`passes`, and the steps that `optimizers` reports. It counts `iterations`, and reads the `weights`.
`loss` reads a pass's `loss_graph` for `probabilities` and `broadcasts`, and `blockers` finds what
stops its gradient. The `window` decides which iterations keep their calls.

`loop_faults` notes the loop's NaN and Inf. `bad_loss` explains those of a loss, `gradient_faults`
those of a backward pass, and `bad_update` those of an update.
"""
