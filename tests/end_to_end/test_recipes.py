"""Runs the recipes that log from a loop, and checks their numbers against outside references."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.data import DataLoader
from torchmetrics.image.fid import FrechetInceptionDistance

from aggregator import aggregate
from tests.support import evaluations
from tests.support.docs import BLOCKS, check_blocks_were_run
from tests.support.references import scipy_interval
from writer import Writer, indexed
from writer.identity import attempt_id

pytestmark = pytest.mark.slow
SLIDES, SUITE, *EMBEDDINGS = (
    one.code for one in BLOCKS if one.run_by and one.run_by.samefile(__file__)
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(attempt_id, "_job_token", None)


def run(code, dataset=(), **given):
    names = {"Writer": Writer, "indexed": indexed, "aggregate": aggregate, **given}
    names |= {"dataset": dataset, "loader": DataLoader(dataset, 16)}
    exec(code, names)
    return names


def test_slides():
    frame = evaluations.patches().assign(probs=lambda frame: torch.tensor(frame.loss).sigmoid())
    dataset = list(frame[["loss", "target", "slide", "patient"]].itertuples(False, None))
    result = run(SLIDES, dataset, model=lambda patches: patches)["result"]
    slides = frame.groupby("slide").mean()
    of_patient = [part[["probs", "target"]].to_numpy() for _, part in slides.groupby("patient")]

    def auroc(drawn):
        probs, target = np.concatenate([of_patient[at] for at in drawn]).T
        return np.mean(probs[target == 1, None] > probs[target == 0])

    assert result.metrics == {"slide_auroc": pytest.approx(auroc(range(20)))}
    assert result.intervals == {"slide_auroc": scipy_interval(auroc, np.arange(20))}


def test_suite():
    rng = np.random.default_rng(0)
    questions = [
        {
            "text": "",
            "choices": rng.normal(size=2 + n % 3),
            "answer": n % 2,
            "subject": "aab"[n % 3],
        }
        for n in range(40)
    ]
    given = {"questions": questions, "rank": 0, "world_size": 1}
    result = run(SUITE, log_likelihood=lambda text, choice: float(choice), **given)["result"]
    right = pd.Series([one["choices"].argmax() == one["answer"] for one in questions])
    by_subject = right.groupby([one["subject"] for one in questions]).mean()
    assert result.metrics == pytest.approx({"micro": right.mean(), "macro": by_subject.mean()})
    assert result.tables["macro"]["value"] == pytest.approx(by_subject.tolist())


def test_embeddings():
    rng = np.random.default_rng(0)
    label = rng.integers(3, size=50)
    image = rng.normal(label[:, None] * [1, -1, 0, 0], size=(50, 4))
    text = image + rng.normal(size=image.shape)
    dataset = list(zip(image, text, label, strict=True))
    names = run("".join(EMBEDDINGS), dataset, encode_image=torch.clone, encode_text=torch.clone)
    logged_image, logged_text = names["image"], names["text"]

    recall = top_k_accuracy_score(range(50), cosine_similarity(text, image), k=5)
    assert names["recall_at"](5, logged_text, logged_image) == recall
    neighbours = KNeighborsClassifier(5, metric="cosine")
    accuracy = cross_val_score(neighbours, image, label, cv=LeaveOneOut()).mean()
    assert names["knn_accuracy"](5, logged_image, names["label"]) == pytest.approx(accuracy)
    features = torch.nn.Identity()
    features.num_features = 4
    distance = FrechetInceptionDistance(features)
    distance.update(torch.tensor(image), real=True)
    distance.update(torch.tensor(text), real=False)
    assert names["fid"](logged_image, logged_text) == pytest.approx(float(distance.compute()))
    check_blocks_were_run(__file__, [SLIDES, SUITE, *EMBEDDINGS])
