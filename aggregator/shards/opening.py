"""Opens an attempt of either kind as an evaluation."""

from __future__ import annotations

from collections.abc import Sequence

from aggregator.shards.evaluation import Evaluation
from aggregator.shards.markers import open_from_markers
from aggregator.shards.sealed import open_resumable
from aggregator.shards.verdicts import read_scored
from writer.format import paths
from writer.format.columns import INDEX
from writer.storage.folder import Folder


def open_evaluation(
    folder: Folder, files: Sequence[str], *, allow_missing: bool = False
) -> Evaluation:
    """Reads the records that commit an attempt's rows. With `allow_missing`, some may be lacking.

    It has the columns that scorers have stored for those rows.
    Raises `Unfinished` or `EvaluationFailed`.
    """
    read = open_resumable if paths.is_resumable(folder.name) else open_from_markers
    evaluation = read(folder, files, allow_missing=allow_missing)
    logged = [INDEX, *evaluation.layout.columns, *evaluation.layout.batch_values]
    scored = read_scored(folder, files, evaluation.digest, logged)
    return evaluation.with_scored(scored) if scored else evaluation
