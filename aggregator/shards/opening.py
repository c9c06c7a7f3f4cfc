"""Opens an attempt of either kind as an evaluation."""

from __future__ import annotations

from collections.abc import Sequence

from aggregator.shards.evaluation import Evaluation
from aggregator.shards.markers import open_from_markers
from aggregator.shards.sealed import open_resumable
from writer.format import paths
from writer.format.storage import Folder


def open_evaluation(
    folder: Folder, files: Sequence[str], *, allow_missing: bool = False
) -> Evaluation:
    """Reads the records that commit an attempt's rows. With `allow_missing`, some may be lacking.

    Raises `Unfinished` or `EvaluationFailed`.
    """
    read = open_resumable if paths.is_resumable(folder.name) else open_from_markers
    return read(folder, files, allow_missing=allow_missing)
