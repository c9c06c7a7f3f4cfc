"""Metric arithmetic, which knows nothing of ranks, devices or shards.

`metric` says what a metric is, and `registry` lists the modules that define some.
"""
