"""Writes a rank's shards in background threads, and then its marker."""
