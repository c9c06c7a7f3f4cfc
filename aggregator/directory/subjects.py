"""Tells another try at an evaluation from another evaluation under the same name and step."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from writer.format import paths
from writer.format.meta import differing, identifying_job
from writer.format.records import Marker, Origin, Record, read_if_valid
from writer.format.storage import Folder


@dataclass(frozen=True)
class Subject:
    """What an attempt evaluated, and for which job, as its first rank's marker says."""

    size: int | None
    meta: dict[str, str]
    origin: Origin | None
    job_saw_another: bool

    def other_job(self, other: Subject) -> str | None:
        """Says what shows that `other` is of another job, and not of an earlier run of this one."""
        if self.origin is None or other.origin is None or self.origin.is_of_job(other.origin):
            return None
        if self.job_saw_another or other.job_saw_another:
            return "another job that ran at the same time"
        for key, _, _ in differing([self.meta, other.meta]):
            return f"another job, whose {key} is {other.meta[key]:.80} and not {self.meta[key]:.80}"
        return None

    def difference(self, other: Subject) -> str | None:
        """Says what `other` is of, if it is another evaluation than this one."""
        if self.size is not None and other.size is not None and self.size != other.size:
            return f"{other.size:,} samples and not {self.size:,}"
        return self.other_job(other)


def read_subject(attempt: Folder, files: Collection[str]) -> Subject | None:
    """Returns None unless every rank has committed."""
    marker = read_if_valid(attempt, paths.record_file(0, "marker"), Marker)
    if marker is None or len(paths.ranks_with("marker", files)) < marker.world_size:
        return None
    origin = marker.origin
    shared = origin and read_if_valid(
        attempt.parent.parent, paths.shared_file(origin.process), Record
    )
    meta = identifying_job(marker.meta, marker.host, marker.written_at)
    return Subject(marker.size, meta, origin, bool(shared))
