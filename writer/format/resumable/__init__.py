"""The files of a resumable evaluation, which is a set of samples and not a set of ranks.

Workers commit shards one at a time. The `ledger` adds those up, and the `seal` fixes which count.
"""
