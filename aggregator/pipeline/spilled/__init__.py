"""The pipeline for an evaluation that exceeds the memory, or that runs on a cluster.

The rows are put aside by ranges of ids, and every later step is a task for each range.
"""
