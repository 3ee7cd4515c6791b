"""Where two runs part.

`pairing` pairs the calls, `matching` pairs their tensors, `judging` measures each pair of tensors,
`locating` follows the first difference back to its cause, and `explaining` and `report` word it.
`outcome` runs these in turn.
"""
