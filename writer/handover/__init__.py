"""Prepares the job's `metrics=` for its own aggregator: names as text, and objects as pickles."""
