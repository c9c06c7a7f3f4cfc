"""The aggregator's side of `aggregate=True`: the job that started it, and that job's objects."""
