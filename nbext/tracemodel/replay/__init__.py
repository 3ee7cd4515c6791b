"""Runs a recorded call again. Read it in this order.

While a trace runs, `snapshot` takes the start of each outermost call. It notes the model's `state`
and torch's `modes`, and copies the `tensors` and `objects` that the call is given, and a `copier`
chooses what of the model to copy. `changes` has the two tests, one cheap and one exact, that tell
whether any of these has changed. `holders` tells whether the trace must keep a model alive.
`weights` knows which weights the traced loop changed, and keeps those of the first findings.

Afterwards, `rerun` sets a step and its `arguments` up again, and runs it under hooks. That happens
on a `stage`, hidden from traces and safe from other threads, and a `backup` puts everything back.
`visit` stops that run at one call, and makes the call ready. `verify` compares the result with the
recording, and looks for the cause of a difference.

The rest are clients of `rerun`: `results` replays a call and recomputes a tensor, `zoom` traces a
call's operators, `inspection` and `attention` look at what a trace does not hold, `profile` finds
what each module costs, and `graph`, `nodes`, `program` and `export` turn a call into Python.
"""
