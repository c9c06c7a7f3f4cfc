"""Instance masks are stored in COCO's run-length form, as pycocotools would encode them."""

import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from pycocotools import mask as reference

import writer.capture.columns
from tests.support.devices import no_synchronisation
from tests.support.jobs import failure_of, only_result, write_ranks
from writer import WriteError, Writer


def encoded(masks):
    runs = [reference.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
    return [{"size": one["size"], "counts": one["counts"].decode()} for one in runs]


def stored(root):
    rows = pq.read_table(only_result(root).predictions)["pred"].to_pylist()
    return [row["masks"] for row in rows]


def log(root, samples):
    with Writer(root, size=len(samples)) as out:
        out.log(range(len(samples)), pred=[{"labels": [1], "masks": one} for one in samples])


def test_encoding_equals_pycocotools(root):
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (1, 9), (9, 1), (2, 2), *rng.integers(1, 60, (40, 2))]
    samples = [rng.random((5, *size)) < np.c_[[0, 0.01, 0.5, 0.99, 1]][..., None] for size in sizes]
    large = np.zeros((2, 1100, 1000), bool)
    large[0, -3:, -1] = large[1, 5:900, 20:700] = True
    samples += [large, np.zeros((0, 4, 4), bool)]
    log(root, samples)
    assert stored(root) == [encoded(masks) for masks in samples]


def test_every_form_is_stored_alike(root):
    masks = np.random.default_rng(1).random((2, 5, 7)) < 0.5
    soft = torch.tensor(np.where(masks, 0.51, 0.5)[:, None], requires_grad=True)
    flat = [np.r_[False, mask.T.ravel()] for mask in masks]
    runs = [np.diff(np.flatnonzero(np.diff(one)), prepend=0, append=35).tolist() for one in flat]
    forms = [
        *(masks.astype(dtype) for dtype in (bool, np.uint8, np.int64, np.float16)),
        *(soft, soft.half(), soft.bfloat16(), soft.detach().numpy()),
        masks.astype(np.uint8) * 255,
        np.asfortranarray(masks),
        torch.tensor(masks).long(),
        list(torch.tensor(masks)),
        encoded(masks),
        reference.encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8)),
        [{"size": (5, 7), "counts": counts} for counts in runs],
    ]
    empty = [[], torch.tensor([]), torch.zeros(0, 1, 5, 7)]
    log(root, [*forms, *empty, None])
    assert stored(root) == [encoded(masks)] * len(forms) + [[]] * len(empty) + [None]


def test_the_caller_copies_and_neither_reads_nor_encodes(root, put, monkeypatch):
    threads, run_lengths = set(), writer.capture.columns.count_runs

    def watched(mask):
        threads.add(threading.current_thread())
        return run_lengths(mask)

    monkeypatch.setattr(writer.capture.columns, "count_runs", watched)
    soft, hard = put([[[[0.9, 0.1], [0.2, 0.7]]]]), put([[[True, True], [False, False]]])
    with Writer(root, size=2) as out, no_synchronisation(soft):
        out.log([0, 1], pred=[{"labels": [1], "masks": one} for one in (soft, hard)])
        soft.zero_()
        hard.zero_()
    assert stored(root) == [encoded([np.eye(2)]), encoded([[[1, 1], [0, 0]]])]
    assert threads
    assert threading.current_thread() not in threads


def test_masks_of_another_kind_are_stored_as_they_are(root):
    log(root / "attention", [torch.tensor([1, 1, 0])])
    assert stored(root / "attention") == [[1, 1, 0]]
    with Writer(root / "unlabelled", size=1) as out:
        out.log([0], pred=[{"masks": np.full((1, 1, 2), 0.25)}])
    assert stored(root / "unlabelled") == [[[[0.25, 0.25]]]]


@pytest.mark.parametrize("runs", [{"counts": [1, 2]}, {"counts": b"\xff"}, {"size": [4]}])
def test_bad_run_lengths_are_refused(root, runs):
    with pytest.raises(ValueError, match="'pred' holds a mask that is not valid COCO RLE"):
        log(root, [[{"size": [2, 2], "counts": [4], **runs}]])


def test_repeats_are_compared_by_their_pixels(root):
    mask = np.zeros((1, 40, 40), bool)
    mask[0, 5:30, 5:30] = True
    other = mask.copy()
    other[0, -1, -1] = True
    for name, second in {"same": encoded(mask), "other": other}.items():
        ranks = [[([0], {"target": [{"labels": [1], "masks": one}]})] for one in (mask, second)]
        write_ranks(root / name, ranks, size=1)
    same = only_result(root / "same")
    assert (same.state, same.duplicates) == ("complete", 1)
    assert "two different targets" in failure_of(root / "other")


def test_only_pred_and_target_have_their_masks_encoded(root):
    with Writer(root, size=1) as writer:
        writer.log([0], saliency=[{"labels": [1], "masks": np.full((1, 1, 2), 0.25)}])
    assert only_result(root).to_pandas()["saliency"][0]["masks"][0][0].tolist() == [0.25, 0.25]


def test_mask_logits_are_refused(root, recwarn):
    logits = torch.tensor([[[-6.0, 0.25], [4, -3]]])
    log(root / "probabilities", [logits.sigmoid()])
    assert not recwarn
    with pytest.raises(WriteError, match=r"as logits do. Log masks.sigmoid"):
        log(root / "logits", [logits])
