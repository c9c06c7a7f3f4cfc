"""Refuses markers whose ranks were not running one evaluation of one model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from writer.errors import EvaluationFailed
from writer.format.messages import some_of
from writer.format.old_versions import rank_that_retried_alone
from writer.format.records import Marker
from writer.format.weights import WHY_WEIGHTS_DIFFER, digest_of_weights

_IN_STEP = "Give each evaluation a step= or name= of its own"


def require_one_launch(markers: Sequence[Marker]) -> None:
    """Raises `EvaluationFailed` if the ranks come from different starts of a job."""
    known = [marker for marker in markers if marker.launch is not None]
    for marker in known:
        if marker.launch != known[0].launch:
            raise EvaluationFailed(
                f"Ranks {known[0].rank} and {marker.rank} come from different launches, so this "
                "would be a mix of two runs. Give each rerun a new attempt=. If the ranks are "
                "meant to be started one by one, pass rank= and world_size= beside attempt=."
            )
    histories = {marker.rank: marker.origin for marker in markers if marker.origin}
    if (rank := rank_that_retried_alone(histories)) is not None:
        raise EvaluationFailed(
            f"Rank {rank} retried this step alone, so this would be a mix of two evaluations. "
            f"{_IN_STEP}."
        )


def require_one_model(markers: Sequence[Marker]) -> str | None:
    """Returns the fingerprint of the weights that all ranks have. Raises `EvaluationFailed`."""
    given = {marker.rank: marker.weights for marker in markers if marker.weights is not None}
    if given and (other := next((one for one in markers if one.weights is None), None)):
        raise EvaluationFailed(
            f"Rank {min(given)} passed model= and rank {other.rank} did not, so they may have run "
            f"different evaluations. Pass it on every rank. {_IN_STEP}."
        )
    seen: dict[str, tuple[int, str]] = {}
    shared = False
    for rank, weights in given.items():
        shared |= not seen.keys().isdisjoint(weights)
        differing = [n for n, one in weights.items() if seen.setdefault(n, (rank, one))[1] != one]
        if differing:
            raise EvaluationFailed(
                f"Ranks {seen[differing[0]][0]} and {rank} evaluated different weights: they "
                f"differ in {some_of(differing, shown=3)}. {WHY_WEIGHTS_DIFFER}"
            )
    if shared or len(markers) == 1:
        return digest_of_weights(digest for _, digest in seen.values())
    if repeated := next((marker for marker in markers if marker.relies_on_weights), None):
        raise EvaluationFailed(
            f"Rank {repeated.rank} opened this step again, and the ranks' models share no tensor "
            f"that would show that they are in step. {_IN_STEP}."
        )
    return None


def notes_on_meta(markers: Sequence[Marker]) -> dict[str, str]:
    """Lists the keys of `meta` that differ among the ranks, since a result has only one's."""
    given = [marker for marker in markers if marker.meta is not None]
    metas = [one.meta if isinstance(one.meta, Mapping) else {"meta": one.meta} for one in given]
    keys = [
        key
        for key in dict.fromkeys(key for meta in metas for key in meta)
        if len({json.dumps(meta.get(key), sort_keys=True) for meta in metas}) > 1
    ]
    note = f"The ranks' meta differs in {some_of(keys)}. The result has that of rank "
    return {"meta": f"{note}{given[0].rank}."} if keys else {}
