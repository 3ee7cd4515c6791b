"""The logs of several ranks, taken together.

`digest` sums up one rank, and `blame` finds the causes among all the digests. `counterparts` finds
a call or tensor on another rank, for `shards` to make it whole and `agreement` to compare its
copies. `merging` makes one log of all ranks, to compare with a single process.
"""
