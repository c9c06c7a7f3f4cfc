"""Evaluations written by every rank in turn, in this process."""

import numpy as np

from aggregator import aggregate
from writer import Writer


def write_ranks(root, ranks, *, size, attempt="a", **options):
    """`ranks` has, for each rank, a list of `(index, columns)` batches. Returns the writers."""
    writers = []
    for rank, batches in enumerate(ranks):
        with Writer(
            root, size=size, rank=rank, world_size=len(ranks), attempt=attempt, **options
        ) as writer:
            for index, columns in batches:
                writer.log(index, **columns)
        writers.append(writer)
    return writers


def take(values, rows):
    if isinstance(values, dict):
        return {key: take(inner, rows) for key, inner in values.items()}
    return [values[row] for row in rows] if isinstance(values, list) else values[rows]


def share_out(columns, order, world_size, batch_size, ids=None):
    """Batches for each rank, padded with repeats as DistributedSampler pads."""
    padded = np.resize(order, -(-len(order) // world_size) * world_size)
    shares = (padded[rank::world_size] for rank in range(world_size))
    return [
        [
            (rows if ids is None else take(ids, rows), take(columns, rows))
            for rows in np.split(share, range(batch_size, len(share), batch_size))
        ]
        for share in shares
    ]


def count_rows(columns):
    first = next(iter(columns.values()))
    return count_rows(first) if isinstance(first, dict) else len(first)


def evaluate(root, columns, metrics=None, *, world_size=1, batch_size=64, **options):
    """Log whole columns, and return the one result."""
    size = count_rows(columns)
    write_ranks(
        root, share_out(columns, np.arange(size), world_size, batch_size), size=size, **options
    )
    return only_result(root, metrics)


def only_result(root, metrics=None, **options):
    (result,) = aggregate(root, metrics, **options)
    return result


def failure_of(root, metrics=None):
    result = only_result(root, metrics)
    assert (result.state, result.metrics, result.predictions) == ("failed", {}, None)
    return result.error
