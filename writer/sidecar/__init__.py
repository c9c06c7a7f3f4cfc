"""`aggregate=True`: starts the job's own aggregator, and sends it the metrics that are objects."""
