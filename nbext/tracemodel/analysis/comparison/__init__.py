"""Where two runs part.

`pairing` pairs the calls, `matching` pairs their tensors, `judging` rules on each pair of tensors,
and `locating` follows the first difference back to its cause. `outcome` runs these in turn, and
`explaining`, `report` and `table` present the result.
"""
