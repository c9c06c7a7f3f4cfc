"""Publishes, updates and removes `metrics.json` and `predictions.parquet`."""
