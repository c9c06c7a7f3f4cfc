"""Scores each evaluation as it completes, for `aggregator watch`."""
