"""What went wrong in a log.

`model` feeds the log to a list of detectors, and sums up their findings in a verdict. Each
detector has a file. `nonfinite` finds the causes of NaN and Inf: `origins` follows them to where
they were born, `masks` tells which are meant, and `loop_faults` speaks of those of a training loop.
`crashes` explains exceptions, with `backward` for those of autograd, `ranges` for targets and
indices, and `memory` for a full device. `messages` has the words.

`training` does the same for the faults of a loop that raise nothing. Its detectors build on
`alarms`, and have a file for each family: `weights`, `cuts`, `zeros`, `order`, `loss`, `modes`
and `dynamics`.
"""
