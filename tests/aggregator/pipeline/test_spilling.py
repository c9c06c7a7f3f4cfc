"""Whatever the limit on memory, a result has the same bits, notes, error and merged file."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import stats
from sklearn import metrics as reference

from aggregator.metrics.classification import score_ranges
from aggregator.pipeline import run, summarise
from aggregator.results import predictions
from aggregator.spilling import memory
from tests.support.jobs import only_result, share_out, write_ranks
from writer import Mean, Writer

MANY = 140_000  # three ranges of a sum


@pytest.fixture(autouse=True)
def ranges(monkeypatch):
    """How many ranges of ids each evaluation that spilled had."""
    found, sort = [], run.sort_rows

    def counted(*arguments):
        rows, batches = sort(*arguments)
        if not rows.tasks.in_memory:
            found.append(len(rows.ranges))
        return rows, batches

    monkeypatch.setattr(run, "sort_rows", counted)
    monkeypatch.setattr(predictions, "_ROW_GROUP_BYTES", 300_000)
    return found


def both_ways(root, metrics=None, **options):
    spilled = only_result(shutil.copytree(root, f"{root}-copy"), metrics, memory="1KiB", **options)
    held = only_result(root, metrics, **options)
    for field in ("state", "error", "metrics", "tables", "notes", "samples", "duplicates"):
        assert getattr(spilled, field) == getattr(held, field), field
    if held.state == "complete":
        files = [one.folder.read("predictions.parquet", 1 << 30) for one in (spilled, held)]
        assert files[0] == files[1]
    return held


def log(root, columns, size, ids=None, **options):
    order = np.random.default_rng(1).permutation(size)
    write_ranks(root, share_out(columns, order, 3, 9000, ids), size=size, buffer_bytes=1, **options)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("scores", ["distinct", "mostly 0", "all equal"])
def test_two_classes_by_ranges_of_scores(root, ranges, monkeypatch, weighted, scores):
    monkeypatch.setattr(score_ranges, "LEAST_SCORES_PER_RANGE", 9000)
    monkeypatch.setattr(score_ranges, "rows_per_range", lambda _: 30_000)
    rng = np.random.default_rng(0)
    target = rng.integers(2, size=MANY)
    probs = np.clip(rng.normal(0.4 + 0.1 * target, 0.2), 0.001, 0.999)
    probs = {"distinct": probs, "mostly 0": (probs - 0.6).clip(0).round(3)}.get(scores, 0 * probs)
    weight = rng.random(MANY) * (rng.random(MANY) > 0.1) if weighted else None
    known = rng.random(MANY) > 0.2 * weighted
    columns = {"probs": probs, "target": np.where(known, target, -100)}
    log(root, {**columns, **({"weight": weight} if weighted else {})}, MANY)
    result, given = both_ways(root), {"sample_weight": weight[known]} if weighted else {}
    target, probs = target[known], probs[known]
    expected = {
        "auroc": reference.roc_auc_score(target, probs, **given),
        "average_precision": reference.average_precision_score(target, probs, **given),
        "log_loss": reference.log_loss(target, probs, **given),
        "accuracy": reference.accuracy_score(target, probs > 0.5, **given),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-11)
    assert ranges == [5]


def test_regression_far_from_0(root):
    rng = np.random.default_rng(0)
    target, weight = rng.normal(1e6, 1, (MANY, 2)), rng.random(MANY)
    pred = target + rng.normal(size=(MANY, 2))
    log(root, {"pred": pred, "target": target, "weight": weight}, MANY)
    result = both_ways(root)
    assert result.metrics["r2"] == pytest.approx(
        reference.r2_score(target, pred, sample_weight=weight)
    )
    rmse = reference.root_mean_squared_error(target, pred, sample_weight=weight)
    assert result.metrics["rmse"] == pytest.approx(rmse)


@pytest.mark.parametrize("labels", [np.arange(40), np.arange(40) * 10**6 - 7, [*"abcdefghij"]])
def test_labels_that_only_some_ranges_have(root, monkeypatch, labels):
    monkeypatch.setattr("aggregator.metrics.classification.class_counts._LEAST_TO_MERGE", 40)
    monkeypatch.setattr(
        "aggregator.metrics.classification.class_counts.rows_per_range", lambda _: 30
    )
    rng, labels = np.random.default_rng(0), np.array(labels)
    target = np.sort(rng.choice(labels, 600))
    pred = np.where(rng.random(600) < 0.8, target, rng.choice(labels, 600))
    log(root, {"pred": pred, "target": target}, 600, task="classification")
    result = both_ways(root, "f1_macro,kappa,confusion_matrix")
    assert result.metrics["f1_macro"] == pytest.approx(
        reference.f1_score(target, pred, average="macro")
    )
    assert result.metrics["kappa"] == pytest.approx(reference.cohen_kappa_score(target, pred))
    cells = reference.confusion_matrix(target, pred)
    assert repr(result.tables["confusion_matrix"]["count"]) == repr(cells[cells > 0].tolist())


def test_tokens_and_several_heads(root):
    rng, size = np.random.default_rng(0), 1500
    target = np.where(rng.random((size, 6)) < 0.2, -100, rng.integers(3, size=(size, 6)))
    heads = {
        "words": {"logits": rng.normal(size=(size, 6, 3)), "target": target},
        "tags": {"probs": rng.random((size, 4)), "target": rng.integers(2, size=(size, 4))},
    }
    log(
        root,
        {**heads, "weight": rng.random(size)},
        size,
        task={"words": "tokens", "tags": "multilabel"},
    )
    assert (
        None not in both_ways(root, "accuracy,f1_macro,auroc,log_loss,words/ece").metrics.values()
    )


ID_FORMS = {
    "dense": lambda n: n,
    "sparse": lambda n: (n * 7919 - 300) * 10**12,
    "text": lambda n: f"é{n * 7919 % 101}/{n}",
    "pairs": lambda n: (f"q{n % 7}", n),
}


@pytest.mark.parametrize("form", ID_FORMS)
@pytest.mark.parametrize("seed", range(10))
def test_faults_are_said_alike(root, ranges, form, seed):
    """Each seed has another mix of repeats, gaps, draws, NaN and bad weights."""
    rng, size, draws = np.random.default_rng([seed, len(form)]), 90, [None, 2][seed % 2]
    rows = [(n, draw) for n in range(size) for draw in range(draws or 1)]
    rows = [rows[at] for at in rng.permutation(len(rows))][: len(rows) - 11 * (seed in (2, 3, 4))]
    rows += [rows[at] for at in rng.integers(len(rows), size=rng.choice([2, 12, 150]))]
    declared = {"size": None if seed == 4 else size, "draws": draws if seed < 5 else None}
    for rank in range(3):
        with Writer(
            root, rank=rank, world_size=3, attempt="a", buffer_bytes=1, **declared
        ) as writer:
            for batch in np.array_split(np.array(rows[rank::3]), 4):
                numbers = batch[:, 0]
                loss = np.sin(numbers) + (seed in (5, 6, 7)) * rng.random(len(batch))
                writer.log(
                    [ID_FORMS[form](n) for n in numbers.tolist()],
                    loss=np.where((numbers % 9 == 0) & (seed == 1), np.nan, loss),
                    weight=numbers % 8 - (seed == 8),
                    target=numbers % 2 + (seed == 9) * rank,
                    step=Mean(float(numbers.sum()), weight=len(batch)),
                    **({"draw": batch[:, 1]} if draws else {}),
                )
    result = both_ways(root)
    assert (result.state == "complete") == (seed in (0, 1, 4)) or seed in (5, 6, 7)
    assert ranges[0] > 2


def test_a_resumed_evaluation_keeps_the_first_worker_of_each_id(root, ranges):
    options = {"size": 60, "resume": "key", "commit_seconds": 0}
    with Writer(root, **options) as first, Writer(root, **options) as second:
        for writer, ids in ((first, range(59, 19, -1)), (second, range(40))):
            writer.log(ids, loss=np.full(40, float(writer is first)))
    result = both_ways(root)
    assert (result.state, result.duplicates, ranges[0] > 2) == ("complete", 20, True)


def test_ids_past_the_text_that_one_array_holds(root, monkeypatch):
    ids = [(f"query-{n % 50}", f"document-{n}") for n in range(500)]
    log(root, {"loss": np.arange(500.0)}, 500, ids)
    expected = only_result(shutil.copytree(root, f"{root}-short"), ci=True)
    monkeypatch.setattr(summarise, "_MOST_TEXT_BYTES", 100)
    result = both_ways(root, ci=True)
    assert (result.metrics, result.intervals) == (expected.metrics, expected.intervals)
    assert result.to_pandas().equals(expected.to_pandas())


def test_what_cannot_fit_is_null_until_there_is_room(root, monkeypatch):
    monkeypatch.setattr(memory, "_TRIFLE_BYTES", 0)
    rng = np.random.default_rng(0)
    columns = {"pred": rng.random(900), "target": rng.random(900), "site": np.arange(900) % 3}
    log(root, columns, 900)
    asked = {name: name for name in ("mae", "r2", "spearman", "mae(per=site)")} | {"rows": len}
    result = only_result(root, asked, memory="100KiB", by="site")
    nulls = [name for name, value in result.metrics.items() if value is None]
    assert (result.state, nulls) == ("complete", ["spearman", "mae(per=site)", "rows"])
    for name in (*nulls, "breakdown"):
        assert "--memory is 100 KiB. Run it again with a larger --memory." in result.notes[name]
    again = only_result(root, asked)
    assert (again.metrics["rows"], again.notes) == (900, {})
    spearman = stats.spearmanr(columns["pred"], columns["target"]).statistic
    assert again.metrics["spearman"] == pytest.approx(spearman)


def test_one_id_for_every_row_is_refused_before_it_is_loaded(root, monkeypatch):
    monkeypatch.setattr(memory, "_TRIFLE_BYTES", 0)
    write_ranks(root, [[([0] * 900, {"loss": np.ones(900)})]], size=900)
    assert "900 rows have one id" in only_result(root, memory="10KiB").error


def test_a_vocabularys_accuracy_needs_no_room_for_its_confusion_matrix(root, monkeypatch):
    monkeypatch.setattr(memory, "_TRIFLE_BYTES", 0)
    target, pred = np.random.default_rng(0).integers(300, size=(2, 1200, 8))
    log(root, {"pred": pred, "target": target}, 1200, task="tokens")
    result = only_result(root, "accuracy,f1_macro,confusion_matrix", memory="100KiB")
    f1 = reference.f1_score(target.ravel(), pred.ravel(), average="macro")
    assert result.metrics["accuracy"] == (pred == target).mean()
    assert result.metrics["f1_macro"] == pytest.approx(f1)
    assert "larger --memory" in result.notes["confusion_matrix"]


def test_many_outputs_and_a_spread_work_by_ranges(root, monkeypatch):
    monkeypatch.setattr(memory, "_TRIFLE_BYTES", 0)
    monkeypatch.setattr("aggregator.metrics.regression._VALUES_PER_RANGE", 5000)
    target, pred = np.random.default_rng(0).normal(size=(2, 900, 50))
    log(root, {"pred": pred, "target": target}, 900)
    expected = {"r2": reference.r2_score(target, pred), "std:pred": pred.std(ddof=1)}
    assert both_ways(root, list(expected)).metrics == pytest.approx(expected, rel=1e-12)


def test_heavy_rows_that_lie_together_are_merged_a_few_at_a_time(root):
    docs = ["long " * 2000 if n < 200 else "a" for n in range(40_000)]
    batches = [range(n, n + 20) for n in range(0, 200, 20)] + [range(200, 40_000)]
    logged = [(list(ids), {"doc": [docs[n] for n in ids], "x": list(ids)}) for ids in batches]
    write_ranks(root, [logged], size=40_000, buffer_bytes=1)
    both_ways(root, "mean:x")
    (merged,) = map(pq.read_metadata, root.rglob("predictions.parquet"))
    groups = [merged.row_group(n).total_byte_size for n in range(merged.num_row_groups)]
    assert max(groups) < 1.2 * predictions._ROW_GROUP_BYTES
