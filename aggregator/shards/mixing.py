"""Looks in the markers for signs that their ranks were not running the same evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from writer.errors import EvaluationFailed
from writer.format.meta import counts_a_share, differing, identifying, without_own_ranks
from writer.format.records import Marker, Origin

_FIX = (
    "Give each evaluation a name or step of its own, or an attempt= that is the same on every rank "
    "and new each time. For ranks to retry on their own, pass resume=."
)


def check_for_mix(markers: Sequence[Marker]) -> dict[str, str]:
    """Returns the result's notes. Raises `EvaluationFailed` if a rank may have retried alone."""
    origins = {marker.rank: marker.origin for marker in markers if marker.origin}
    metas = without_own_ranks({one.rank: identifying(one.meta, one.host) for one in markers})
    signs = [
        *_retries(origins, list(metas.values())),
        *_differences(
            {
                rank: {key: value for key, value in meta.items() if not counts_a_share(key, value)}
                for rank, meta in metas.items()
            }
        ),
        *_differences({r: {"the program": o.program} for r, o in origins.items() if o.program}),
        *_differences(
            {
                rank: {f"the launch's {kind}": value for kind, value in one.launch.items()}
                for rank, one in origins.items()
            }
        ),
        *_collective_between(origins),
    ]
    if not signs:
        return {}
    return {"ranks": f"This may be a mix of two evaluations. {' '.join(signs[:3])} {_FIX}"}


def _retries(origins: dict[int, Origin], metas: Sequence[dict[str, str]]) -> Iterator[str]:
    """Finds a rank whose count of opens may have run ahead, since it alone met an exception."""
    for rank, origin in origins.items():
        if not origin.unexplained or any(_all_agree(key, metas) for key in origin.changed):
            continue  # or `meta` says that it has moved on, to what the others evaluate
        for number in reversed(origin.unexplained):
            peer = next((r for r, one in origins.items() if number not in one.unfinished), None)
            if peer is None:
                continue
            what = (
                f"Rank {rank} left {'its last' if number == origin.number - 1 else 'an earlier'} "
                f"Writer of this step unfinished while rank {peer} committed, and opened the next "
                "with no collective in between."
            )
            if number == origin.number - 1 and origin.store_grew:
                yield f"{what} All is well if the ranks agreed on that through their store."
                break
            if number == origin.number - 1:
                raise EvaluationFailed(
                    f"{what} If it was retrying alone, this would be a mix of two evaluations. "
                    f"{_FIX} Or have the ranks agree what comes next, with an all_reduce."
                )
            if not _have_just_met(list(origins.values())):
                yield f"{what} If it was retrying alone, it is still an evaluation behind."
            break


def _all_agree(key: str, metas: Sequence[dict[str, str]]) -> bool:
    return all(key in meta and meta[key] == metas[0].get(key) for meta in metas)


def _have_just_met(origins: Sequence[Origin]) -> bool:
    """Tells whether this is every rank's first open since a collective that they all count."""
    shared = set.intersection(*(set(origin.collectives) for origin in origins))
    return bool(shared) and all(origin.has_met for origin in origins)


def _differences(described: dict[int, dict[str, str]]) -> Iterator[str]:
    ranks, values = list(described), list(described.values())
    for key, one, other in differing(values):
        yield (
            f"On rank {ranks[one]} {key} is {values[one][key]:.80}, and on rank {ranks[other]} "
            f"it is {values[other][key]:.80}."
        )


def _collective_between(origins: dict[int, Origin]) -> Iterator[str]:
    """Finds a collective that one rank ran after it had committed, and another before it opened."""
    spans: dict[str, dict[int, tuple[int, int]]] = {}
    for rank, origin in origins.items():
        if origin.number:  # an id that was given already says which evaluation is meant
            for group, span in origin.collectives.items():
                spans.setdefault(group, {})[rank] = span
    for of_group in spans.values():
        closed, early = min((span[1], rank) for rank, span in of_group.items())
        opened, late = max((span[0], rank) for rank, span in of_group.items())
        if closed < opened:
            yield (
                f"Rank {early} committed before a collective, such as a barrier, and rank {late} "
                "opened after it, so one of them may have skipped or repeated an evaluation."
            )
            return
