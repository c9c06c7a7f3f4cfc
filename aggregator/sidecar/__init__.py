"""The aggregator's side of `aggregate=True`: the job that started it, and that job's objects.

The job starts `aggregator watch --until-input-ends`. Both ends come from one installation, so what
they send each other may change between releases.
"""
