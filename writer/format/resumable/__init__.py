"""The files of a resumable evaluation, which is a set of samples and not a set of ranks.

Workers commit shards one at a time. The `ledger` adds those up, and the `seal` fixes which count.
Only commits and the seal decide a number. Heartbeats, claims, plans and leases are hints: if they
mislead, only time is lost, and they may change between releases.
"""
