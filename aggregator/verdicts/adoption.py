"""Gives the verdicts that were stored with no digest of their code to the first scorer to come.

A record that is created once says which scorer that was, so that an edit after it scores again.
"""

from __future__ import annotations

import re
from contextlib import suppress

from aggregator.shards.verdicts import Scored
from aggregator.verdicts.named import NamedScorer
from writer.format import paths
from writer.format.records import Record, encode_record, read_if_valid
from writer.format.storage import Folder

_ARGUMENTS = re.compile(r"\+[0-9a-f]{8}\Z")


class Adoption(Record, frozen=True, kw_only=True):
    """The scorer's `version` has taken over the verdicts that are stored under `adopted`."""

    scorer: str
    version: str
    adopted: str


def version_to_adopt(attempt: Folder, scorer: NamedScorer) -> str | None:
    """Claims an attempt's verdicts of this name, and gives the version that they are stored under.

    Returns None if there are none, or other code was first. Raises `OSError`.
    """
    folder, terms = attempt / paths.VERDICTS, scorer.metric.terms
    file = f"{paths.verdicts_prefix(scorer.name, f'+{scorer.bound}')}{'0' * 16}.json"
    if not (claim := read_if_valid(folder, file, Adoption)):
        stored = read_if_valid(attempt, paths.scorer_file(scorer.name), Scored)
        latest = stored.version if stored and stored.origin is not None else None
        version = scorer.version if terms.is_pinned else latest or "1"
        if scorer.bound:
            version = f"{_ARGUMENTS.sub('', version)}+{scorer.bound}"
        prefix = paths.verdicts_prefix(scorer.name, version)
        files = (one for one in folder.list().files if one.startswith(prefix))
        if not latest and not any(_has_origin(folder, one) for one in files):
            return None
        record = Adoption(scorer=scorer.name, version=scorer.version, adopted=version)
        with suppress(FileExistsError):
            folder.create(file, encode_record(record))
        claim = read_if_valid(folder, file, Adoption)
    return claim.adopted if claim and claim.version == scorer.version else None


class _Origin(Record, frozen=True, kw_only=True):
    origin: str | None = None


def _has_origin(folder: Folder, file: str) -> bool:
    record = read_if_valid(folder, file, _Origin)
    return record is not None and record.origin is not None
