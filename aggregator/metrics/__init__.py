"""Metric arithmetic, which knows nothing of ranks, devices or files.

`definition` says what a metric is, and `registry` lists the modules that define some.
"""
