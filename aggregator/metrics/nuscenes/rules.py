"""The benchmark's constants: the devkit's `detection_cvpr_2019` configuration."""

RANGE_METRES = {
    "car": 50,
    "truck": 50,
    "bus": 50,
    "trailer": 50,
    "construction_vehicle": 50,
    "pedestrian": 40,
    "motorcycle": 40,
    "bicycle": 40,
    "traffic_cone": 30,
    "barrier": 30,
}
CLASSES = tuple(RANGE_METRES)
CYCLES = (CLASSES.index("bicycle"), CLASSES.index("motorcycle"))
ATTRIBUTES = (
    "",
    "cycle.with_rider",
    "cycle.without_rider",
    "pedestrian.moving",
    "pedestrian.sitting_lying_down",
    "pedestrian.standing",
    "vehicle.moving",
    "vehicle.parked",
    "vehicle.stopped",
)

MATCH_METRES = (0.5, 1.0, 2.0, 4.0)
ERRORS_AT = MATCH_METRES.index(2.0)
ERRORS = ("translation", "scale", "orientation", "velocity", "attribute")
# Neither moves or has attributes, and a cone has no front.
EXEMPT = {
    "traffic_cone": ("orientation", "velocity", "attribute"),
    "barrier": ("velocity", "attribute"),
}

MAX_PREDICTIONS = 500
MIN_RECALL_PERCENT = 10
MIN_PRECISION = 0.1
MAP_WEIGHT = 5
