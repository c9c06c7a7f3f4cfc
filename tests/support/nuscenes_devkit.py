"""Runs nuscenes-devkit's own loader, filters and evaluation, in the devkit's own venv.

The tests call `score`, which runs this file there as a script.
"""

import json
import os
import sys
import time
from pathlib import Path

ERRORS = {
    "nuscenes_ate": "trans_err",
    "nuscenes_ase": "scale_err",
    "nuscenes_aoe": "orient_err",
    "nuscenes_ave": "vel_err",
    "nuscenes_aae": "attr_err",
}


def score(folder, cases):
    """Each case is `(tokens, columns)`, or has a submission's path as a third item."""
    import pytest

    from tests.support.processes import run

    python = os.environ.get("GATHERLESS_NUSCENES_PYTHON")
    if not python:
        pytest.skip("GATHERLESS_NUSCENES_PYTHON is not set: source .ci/nuscenes-devkit.sh")
    paths = []
    for number, (tokens, columns, *submission) in enumerate(cases):
        truth = _write(folder / f"truth-{number}.json", ground_truth(tokens, columns))
        if not submission:
            results = {
                token: [{"sample_token": token, **box} for box in boxes]
                for token, boxes in sorted(zip(tokens, columns["pred"], strict=True))
            }
            submission = [_write(folder / f"pred-{number}.json", {"meta": {}, "results": results})]
        paths += [truth, *submission]
    return json.loads(run([python, "-I", __file__, *paths]).stdout)


def ground_truth(tokens, columns):
    names = [name for name in columns if name != "pred"]
    return [
        {"sample_token": token, **{name: columns[name][row] for name in names}}
        for row, token in enumerate(tokens)
    ]


def _write(path, content):
    path.write_text(json.dumps(content, default=lambda array: array.tolist()))
    return path


class Database:
    """The tables that the devkit's filters look in, for samples that are not in the data set."""

    def __init__(self, samples):
        self.records = {}
        for sample in samples:
            token = sample["sample_token"]
            racks = {f"{token}/{n}": rack for n, rack in enumerate(sample.get("bike_racks", []))}
            self.records["sample", token] = {"data": {"LIDAR_TOP": token}, "anns": list(racks)}
            self.records["sample_data", token] = {"ego_pose_token": token}
            self.records["ego_pose", token] = {"translation": sample["ego_translation"]}
            for key, rack in racks.items():
                category = {"category_name": "static_object.bicycle_rack"}
                self.records["sample_annotation", key] = {**rack, **category}

    def get(self, table, token):
        return self.records[table, token]


def _evaluate(truth, submission):
    from nuscenes.eval.common import loaders
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.common.data_classes import EvalBoxes
    from nuscenes.eval.detection.data_classes import DetectionBox
    from nuscenes.eval.detection.evaluate import DetectionEval

    started = time.process_time()
    samples, config = json.loads(Path(truth).read_text()), config_factory("detection_cvpr_2019")
    database = Database(samples)
    targets = {
        one["sample_token"]: [{"sample_token": one["sample_token"], **b} for b in one["target"]]
        for one in samples
    }
    evaluation = DetectionEval.__new__(DetectionEval)  # its constructor needs the data set
    evaluation.cfg, evaluation.verbose = config, False
    evaluation.pred_boxes, evaluation.gt_boxes = (
        loaders.filter_eval_boxes(
            database, loaders.add_center_dist(database, boxes), config.class_range
        )
        for boxes in (
            loaders.load_prediction(submission, config.max_boxes_per_sample, DetectionBox)[0],
            EvalBoxes.deserialize(targets, DetectionBox),
        )
    )
    assert set(evaluation.pred_boxes.sample_tokens) == set(targets)
    metrics = evaluation.evaluate()[0]
    found = {"nds": metrics.nd_score, "nuscenes_map": metrics.mean_ap}
    found.update({ours: metrics.tp_errors[theirs] for ours, theirs in ERRORS.items()})
    for name, mean in metrics.mean_dist_aps.items():
        found[f"nuscenes_ap/{name}"] = mean
        for metres in config.dist_ths:
            found[f"nuscenes_ap/{name}/{metres:g}"] = metrics.get_label_ap(name, metres)
    print(f"{submission}: {time.process_time() - started:.2f} s of CPU time", file=sys.stderr)
    return found


if __name__ == "__main__":
    print(json.dumps(list(map(_evaluate, sys.argv[1::2], sys.argv[2::2]))))
