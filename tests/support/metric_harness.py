"""The one check that every metric passes. A metric brings its columns and the expected answer."""

import shutil

import numpy as np
import pytest

from tests.support.jobs import count_rows, only_result, share_out, take, write_ranks


def check_metrics(root, columns, expected, *, tolerance=1e-9, ids=None, config=None, **options):
    """`expected` maps names to the reference's values, or to None for a null with a reason.

    One process must give those values. Then splitting, shuffling, padding with repeats, tiny
    shards, an empty rank and spilling must all give the same bits as one process.
    A per-class value is
    named `<metric>/<class>`; `metrics=` names what to compute where that is not the keys.
    """
    metrics = options.pop("metrics", list(expected))
    size = count_rows(columns)
    in_order, shuffled = np.arange(size), np.random.default_rng(0).permutation(size)
    layouts = {
        "alone": (share_out(columns, in_order, 1, size, ids), {}),
        "padded": (share_out(columns, in_order, 3, max(7, size // 10), ids), {"buffer_bytes": 1}),
        "shuffled": ([*share_out(columns, shuffled, 4, max(5, size // 7), ids), []], {}),
        "all-on-both": (share_out(columns, shuffled, 1, max(9, size // 3), ids) * 2, {}),
    }
    samples = size if ids is None else len(set(take(ids, in_order)))
    results = {}
    for name, (ranks, layout_options) in layouts.items():
        write_ranks(root / name, ranks, size=samples, **options, **layout_options)
        if name == "shuffled":
            shutil.copytree(root / name, root / "spilled")
        results[name] = only_result(root / name, metrics, **({"config": config} if config else {}))
        assert (results[name].state, results[name].error) == ("complete", None), name
        assert results[name].samples == samples

    results["spilled"] = only_result(root / "spilled", metrics, config=config, memory="1KiB")
    assert results["spilled"].notes == results["shuffled"].notes
    alone = results["alone"]
    for name, value in expected.items():
        if value is None:
            assert alone.metrics[name] is None, name
            assert alone.notes[name]
        else:
            wanted = pytest.approx(value, rel=tolerance, abs=tolerance)
            assert alone.metrics[name] == wanted, (name, alone.notes.get(name))
    for name, result in results.items():
        assert (result.metrics, result.tables) == (alone.metrics, alone.tables), name
    return alone
