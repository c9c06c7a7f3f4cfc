"""Names the samples that workers have ended on, or have left unlogged."""

from __future__ import annotations

from collections.abc import Mapping, Set

from writer.format import paths
from writer.format.messages import some_of
from writer.format.records import read_if_valid
from writer.format.resumable.ids import Id
from writer.format.resumable.records import Claim
from writer.format.resumable.workers import Sighting
from writer.storage.folder import Folder


def _find_suspects(attempt: Folder, done: Set[Id], sightings: Mapping[str, Sighting]) -> list[Id]:
    """Finds the unfinished ids that some worker took alone, and died, raised or stalled on."""
    folder, found = attempt / paths.SUSPECTS, []
    for name, generation in paths.latest_claims(folder.list().files).items():
        if name.count("-") != 2:  # it is of a whole batch, and not of one sample
            continue
        claim = read_if_valid(folder, paths.claim_file(name, generation), Claim)
        if claim and claim.id is not None and claim.id not in done:
            holder = sightings.get(claim.worker)
            if claim.deaths or (holder and not holder.holds(claim) and holder.died_in(claim.epoch)):
                found.append(claim.id)
    return sorted(found)


def explain_suspects(
    attempt: Folder, done: Set[Id], sightings: Mapping[str, Sighting]
) -> str | None:
    suspects, sentences = _find_suspects(attempt, done, sightings), []
    if suspects:
        sentences.append(
            f"Workers keep ending on the ids {some_of(suspects)}, even when they take them alone. "
            "Fix or replace those samples, or catch their errors and log a value for each."
        )
    beats = (one.heartbeat for one in sightings.values() if one.heartbeat)
    unlogged = {one for beat in beats for one in beat.unlogged if one not in done}
    if others := sorted(unlogged.difference(suspects)):
        sentences.append(f"Among the ids that workers left unlogged are {some_of(others)}.")
    return " ".join(sentences) or None
