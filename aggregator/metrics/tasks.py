"""What the aggregator knows of each task, beyond its metrics.

`writer.format.tasks` has the other half, which says what columns a task needs.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TaskProfile:
    """How a task's samples and classes are ranked, charted, grouped and exported."""

    # What stands in for a metric that has no value for one sample, as AUROC has none, in order of
    # preference. Then how many samples can be scored by one call each.
    by_sample: tuple[str, ...] = ()
    max_singly: int = 20_000
    by_class: str | None = None
    # Keys of `CHARTS` in report/chart_data.py, and of `SUBMISSIONS` in export/__init__.py.
    charts: tuple[str, ...] = ()
    submission: str | None = None
    # Whether (query, document) ids are scored a query at a time, where there is no `ids` column.
    groups_by_query: bool = False


_LOSS = ("log_loss", "accuracy")
PROFILES = {
    "classification": TaskProfile(
        by_sample=_LOSS, by_class="f1_per_class", charts=("confusion", "curves", "calibration")
    ),
    "multilabel": TaskProfile(by_sample=_LOSS, by_class="f1_per_class", charts=("curves",)),
    "tokens": TaskProfile(by_sample=_LOSS, charts=("confusion", "calibration")),
    "regression": TaskProfile(by_sample=("mae",), charts=("residuals",)),
    "text": TaskProfile(by_sample=("rouge1",)),
    "tagging": TaskProfile(by_sample=("entity_f1",), by_class="entity_f1_per_type"),
    "segmentation": TaskProfile(by_sample=("miou",), by_class="iou_per_class"),
    "detection": TaskProfile(
        by_sample=("coco_ap", "coco_mask_ap"),
        max_singly=2000,
        by_class="coco_ap_per_class",
        submission="coco",
    ),
    "detection3d": TaskProfile(
        by_sample=("nuscenes_map",), max_singly=1000, by_class="nuscenes_ap", submission="nuscenes"
    ),
    "retrieval": TaskProfile(by_sample=("ndcg@10",), groups_by_query=True),
}


def profile_of(task: str | None) -> TaskProfile:
    """Looks a task up. One from a later release, or none, gets an empty profile."""
    return PROFILES.get(task or "", TaskProfile())
