"""What the live page shows of a running evaluation with `resume=`, beside its estimate."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from aggregator.analysis.compare import compare
from aggregator.analysis.estimate import with_fair_part
from aggregator.analysis.intervals import Bootstrap
from aggregator.analysis.rescore import Rescorer
from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.report.listing import Listing, Rows
from aggregator.results.status import Status
from aggregator.settings import Execution, Settings
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.segment import Segment
from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.layouts import merge_layouts
from writer.format.result import Result
from writer.format.resumable.ledger import Ledger

_LATEST = 6


def against_baseline(
    baseline: Result,
    status: Status | None,
    settings: Settings,
    execution: Execution,
    bootstrap: Bootstrap,
) -> dict[str, Any]:
    """Pairs a fair share of the samples with the baseline's, as `compare --allow-partial` does."""
    if not status:
        raise EvaluationFailed("It has been removed.")
    partial = replace(settings, allow_partial=True)
    status, early = with_fair_part(status, partial, execution, in_background=True)
    if not early:
        raise EvaluationFailed(status.record.notes.get("estimate", "It has no estimate now."))
    found = compare(baseline, status.result(), settings, execution, bootstrap, 0, (), early)
    comparison = found.comparison
    rows = sorted(comparison.metrics.items(), key=lambda row: row[0] != comparison.leading)
    return {
        "answer": comparison.answer,
        "samples": found.paired[1].rescorer.count_samples(found.paired[1].positions),
        "metrics": [{"key": key, **row} for key, row in rows if row["difference"] is not None],
    }


def latest_samples(result: Result, settings: Settings, execution: Execution) -> dict[str, Any]:
    """Builds cards for the last rows that the newest workers committed, from those shards alone."""
    ledger = Ledger(result.folder)
    ledger.refresh()
    by_worker, is_open = ledger.shards_by_worker(), ledger.unfinished_workers
    newest = sorted(by_worker, key=lambda one: (one not in is_open, -ledger.authors[one].after))
    wanted = {worker: by_worker[worker][:0] for worker in by_worker}
    for worker in [one for one in newest if one in is_open][:_LATEST] or newest[:1]:
        while by_worker[worker] and sum(shard.rows for shard in wanted[worker]) < _LATEST:
            wanted[worker].insert(0, by_worker[worker].pop())
    if not newest:
        return {"measure": None, "total": 0, "entries": []}
    authors = {worker: ledger.authors[worker] for worker in wanted}
    layout = merge_layouts({k: one.terms.layout for k, one in authors.items() if one.terms.layout})
    segments = [
        Segment(
            rank=rank, host=one.host, nonce=worker, shards=wanted[worker], layout=layout, seconds={}
        )
        for rank, (worker, one) in enumerate(authors.items())
    ]
    author = authors[newest[0]]
    evaluation = Evaluation(
        folder=result.folder,
        segments=segments,
        world_size=len(segments),
        size=author.terms.size,
        draws=author.terms.draws,
        layout=layout,
        digest="",
        nonces=[],
        signed_file=paths.SEAL,
        named_metrics=author.metrics,
        meta=None,
        workers=len(segments),
    )
    # The cards mark errors by the options of the job's metrics.
    plan = choose_metrics(result.name, author.metrics, layout, settings, lenient=True)
    result = replace(result, recipes=plan.recipes())
    rescorer = Rescorer(result, settings, execution, unfinished=evaluation)
    from_end = evaluation.rank_starts[evaluation.ranks_of(rescorer.kept) + 1] - rescorer.kept
    return Listing([Rows(rescorer, np.argsort(from_end, kind="stable")[:_LATEST])]).page()
