"""Hand-made detections."""

G = [0.0, 0.0, 10.0, 10.0]


def found(*boxes, **changes):
    return {
        "boxes": list(boxes),
        "labels": [0] * len(boxes),
        "scores": [0.9] * len(boxes),
    } | changes
