"""Rows on their way to a shard, whether a job logs them or `aggregator import` reads them."""
