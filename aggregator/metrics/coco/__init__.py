"""COCO's figures for boxes and for instance masks, equal to pycocotools'."""

from __future__ import annotations

from collections.abc import Callable

from aggregator.metrics.coco import statistics
from aggregator.metrics.coco.figures import Figure, ap_per_class, count_unmatched
from aggregator.metrics.coco.instances import BOX_FORMATS, Shapes
from aggregator.metrics.definition import Context, Option, Outcome
from aggregator.metrics.flags import AS_LOGGED
from aggregator.metrics.metric import Metric
from aggregator.metrics.samples import Samples

__all__ = ["METRICS", "usual"]

_SIZES = ("small", "medium", "large")
_FIGURES: dict[str, tuple[Callable[[Samples, Context], Outcome], str]] = {
    "ap": (Figure(), "AP over IoU 0.5 to 0.95"),
    "ap50": (Figure(iou=0.5), "AP at IoU 0.5"),
    "ap75": (Figure(iou=0.75), "AP at IoU 0.75"),
    **{f"ap_{size}": (Figure(area=size), f"AP of {size} objects") for size in _SIZES},
    **{f"ar{n}": (Figure(recall=True, detections=n), f"AR of the top {n}") for n in (1, 10, 100)},
    **{f"ar_{size}": (Figure(recall=True, area=size), f"AR of {size} objects") for size in _SIZES},
    "ap_per_class": (ap_per_class, "AP by class"),
}
_BOX_FORMAT = Option(str, "xyxy", BOX_FORMATS, describes_data=True)
_GROUPS: dict[str, Shapes] = {"coco": "boxes", "coco_mask": "masks"}

METRICS = [
    Metric(
        f"{group}_{name}",
        statistics.of_boxes if shapes == "boxes" else statistics.of_masks,
        reduce,
        tasks=("detection",),
        reads=("pred", "target"),
        options={"box_format": _BOX_FORMAT, **AS_LOGGED} if shapes == "boxes" else AS_LOGGED,
        weighted=False,
        summary=f"{summary}, for {shapes}",
        libraries=("hotcoco",),
        extra="detection",
        higher_is_better=True,
        errors=count_unmatched,
        group=group if isinstance(reduce, Figure) else None,
    )
    for group, shapes in _GROUPS.items()
    for name, (reduce, summary) in _FIGURES.items()
]


def usual(context: Context) -> list[str]:
    logged = [group for group, shapes in _GROUPS.items() if not statistics.lacking(context, shapes)]
    return logged or ["coco"]
