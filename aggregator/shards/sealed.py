"""Reads a resumable attempt as an evaluation. Each worker's shards are one segment."""

from __future__ import annotations

from collections.abc import Sequence

from aggregator.shards.evaluation import Evaluation
from aggregator.shards.marker_limits import exceeded_limit
from aggregator.shards.markers import Unfinished
from aggregator.shards.segment import Segment
from aggregator.shards.shard_file import TransientFailure, is_transient
from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.layouts import merge_layouts
from writer.format.result import digest_of
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Seal
from writer.format.resumable.seal import draft_seal, read_seal
from writer.format.resumable.terms import terms_of
from writer.storage.folder import Folder


def open_resumable(
    folder: Folder, files: Sequence[str], *, allow_missing: bool = False
) -> Evaluation:
    """Reads the seal. With `allow_missing` and no seal, it takes what is intact at this moment.

    Raises `Unfinished` or `EvaluationFailed`.
    """
    if paths.SEAL in files:
        try:
            return _evaluation_of(folder, read_seal(folder))
        except OSError as error:
            kind = TransientFailure if is_transient(error) else EvaluationFailed
            raise kind(f"Cannot read the seal: {error}.") from error
    if allow_missing:
        ledger = Ledger(folder)
        ledger.refresh(files)
        ledger.verify(record_damage=False)
        if terms := terms_of(ledger):
            return _evaluation_of(folder, draft_seal(ledger, terms))
    raise Unfinished("Some samples are not done.", None)


def _evaluation_of(folder: Folder, seal: Seal) -> Evaluation:
    layout = seal.terms.layout
    shards = [shard for worker in seal.workers for shard in worker.shards]
    if excess := exceeded_limit(shards, layout):
        raise EvaluationFailed(f"{folder.path_of(paths.SEAL)} declares {excess}, which is refused.")
    segments = [
        Segment(
            rank=number,
            host=worker.host,
            nonce=worker.nonce,
            shards=worker.shards,
            layout=layout,
            seconds={"wall": worker.seconds},
        )
        for number, worker in enumerate(seal.workers)
    ]
    return Evaluation(
        folder=folder,
        segments=segments,
        world_size=len(segments),
        size=seal.terms.size,
        draws=seal.terms.draws,
        layout=merge_layouts({"the seal": layout} if layout else {}),
        digest=digest_of(seal.workers),
        nonces=[seal.nonce],
        signed_file=paths.SEAL,
        named_metrics=seal.metrics,
        meta=seal.meta,
        weights=seal.terms.weights,
        resume=seal.terms.key,
        workers=seal.took_part,
        redone=seal.redone,
    )
