"""Turns shards into numbers. Nothing here writes a file that lasts."""
