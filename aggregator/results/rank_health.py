"""Where each rank's time went, and what that says about the job."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from aggregator.shards.segment import Segment
from writer.format.messages import name_ranks

_STRAGGLER_RATIO = 1.5
_DATA_BOUND_SHARE = 0.5
_NOISE_SECONDS = 0.5


def rank_health(
    segments: Sequence[Segment], samples: int, kept: int, dropped: int, *, are_ranks: bool
) -> dict[str, Any]:
    ranks = [_describe(segment) for segment in segments]
    if not are_ranks:  # workers come and go, and take what they can
        return {"ranks": ranks, "findings": []}
    findings = [_straggler(ranks), _data_bound(ranks)]
    if 1 < len(segments) < samples and dropped >= 0.9 * kept * (len(segments) - 1):
        findings.append(
            f"All {len(segments)} ranks evaluated the same samples, which is {len(segments)} times "
            "the work. Give the loader a DistributedSampler, or for replicas of one model pass "
            "ranks= to Writer."
        )
    return {"ranks": ranks, "findings": [text for text in findings if text]}


def _describe(segment: Segment) -> dict[str, Any]:
    wall, log = segment.seconds.get("wall", 0.0), segment.seconds.get("log", 0.0)
    data = segment.seconds.get("data")
    return {
        "rank": segment.rank,
        "host": segment.host,
        "samples": segment.rows,
        "wall_seconds": round(wall, 4),
        "log_seconds": round(log, 4),
        "data_seconds": None if data is None else round(data, 4),
        "model_seconds": None if data is None else round(max(0, wall - log - data), 4),
    }


def _straggler(ranks: Sequence[dict[str, Any]]) -> str | None:
    *others, slowest = sorted(ranks, key=lambda rank: rank["wall_seconds"])
    others = [rank for rank in others if rank["samples"]]
    if not others:
        return None

    def usual(field: str) -> float:
        return float(statistics.median(rank[field] or 0 for rank in others))

    wall = slowest["wall_seconds"]
    if wall < max(_STRAGGLER_RATIO * usual("wall_seconds"), usual("wall_seconds") + _NOISE_SECONDS):
        return None
    places = {"data_seconds": "waiting for data", "model_seconds": "in the model"}
    places["log_seconds"] = "in log, so its storage is behind"
    excess = {field: (slowest[field] or 0) - usual(field) for field in places}
    largest, cause = max(excess, key=excess.__getitem__), ""
    if slowest["samples"] > _STRAGGLER_RATIO * usual("samples"):
        cause = f" It had {slowest['samples']:,} samples, against {usual('samples'):,.0f}."
    elif excess[largest] > (wall - usual("wall_seconds")) / 2:
        cause = f" It spent {excess[largest]:.1f} s more {places[largest]}."
    return (
        f"Rank {slowest['rank']} on {slowest['host']} is a straggler: {wall:.1f} s, against the "
        f"others' median of {usual('wall_seconds'):.1f} s.{cause}"
    )


def _data_bound(ranks: Sequence[dict[str, Any]]) -> str | None:
    bound = [
        rank
        for rank in ranks
        if (rank["data_seconds"] or 0)
        > max(_DATA_BOUND_SHARE * rank["wall_seconds"], _NOISE_SECONDS)
    ]
    if not bound:
        return None
    share = sum(rank["data_seconds"] for rank in bound) / sum(
        rank["wall_seconds"] for rank in bound
    )
    return (
        f"The loop is data-bound on {name_ranks([rank['rank'] for rank in bound])}: {share:.0%} of "
        "the time went to waiting for the loader. Add workers, or move the data closer."
    )
