import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from tests.support.metric_harness import check_metrics

ERRORS = {
    "mse": sk.mean_squared_error,
    "rmse": sk.root_mean_squared_error,
    "mae": sk.mean_absolute_error,
    "r2": sk.r2_score,
}


def noisy(shape, offset=0.0):
    rng = np.random.default_rng(0)
    target = rng.normal(size=shape).round(1) + offset  # rounded, so that ranks tie
    return target + rng.normal(size=shape).round(1), target


@pytest.mark.parametrize("offset", [0, 1e6], ids=["centred", "far-from-zero"])
@pytest.mark.parametrize("pred_shape", [(101,), (101, 1)])
@pytest.mark.sweep
def test_one_output(root, pred_shape, offset):
    pred, target = noisy(101, offset)
    expected = {name: score(target, pred) for name, score in ERRORS.items()}
    expected["pearson"] = stats.pearsonr(pred, target).statistic
    expected["spearman"] = stats.spearmanr(pred, target).statistic
    check_metrics(root, {"pred": pred.reshape(pred_shape), "target": target}, expected)


def test_several_outputs_with_weights(root):
    pred, target = noisy((101, 3))
    weight = np.arange(101) % 4
    expected = {name: score(target, pred, sample_weight=weight) for name, score in ERRORS.items()}
    repeated = np.repeat(pred, weight, axis=0), np.repeat(target, weight, axis=0)
    expected["pearson"] = stats.pearsonr(*repeated).statistic.mean()
    check_metrics(
        root, {"pred": pred, "target": target, "weight": weight}, {**expected, "spearman": None}
    )


def test_maps_of_differing_sizes_are_one_pool(root):
    pairs = [noisy((2 + n % 3, 4 + n % 5)) for n in range(20)]
    pred, target = ([pair[side] for pair in pairs] for side in (0, 1))
    flat_pred, flat_target = (np.concatenate([m.ravel() for m in maps]) for maps in (pred, target))
    expected = {name: ERRORS[name](flat_target, flat_pred) for name in ("mse", "rmse", "mae")}
    check_metrics(root, {"pred": pred, "target": target}, {**expected, "r2": None})


def test_constant_targets(root):
    columns = {"pred": np.array([1.0, 2, 3]), "target": np.full(3, 0.1)}
    check_metrics(root, columns, {"mae": 1.9, "r2": None, "pearson": None, "spearman": None})


def test_means_and_sums_of_columns(root):
    loss, _ = noisy(50)
    ragged = [loss[: n % 7] for n in range(50)]
    columns = {
        "loss": {"box": loss},
        "right": loss > 0,
        "ragged": ragged,
        "extra": [{"page": n, "doc": "x"} for n in range(50)],
    }
    expected = {
        "mean:loss/box": loss.mean(),
        "sum:loss/box": loss.sum(),
        "sum:right": (loss > 0).sum(),
        "mean:ragged": np.concatenate(ragged).mean(),
        "mean:extra/page": 24.5,
        "mean:extra/doc": None,
        "mean:loss/bx": None,
    }
    result = check_metrics(root, columns, expected)
    assert "Did you mean 'loss/box'" in result.notes["mean:loss/bx"]


def test_weighted_mean(root):
    loss, weight = noisy(50)[0], np.arange(50.0)
    expected = {"mean:loss": np.average(loss, weights=weight), "sum:loss": (loss * weight).sum()}
    check_metrics(root, {"loss": loss, "weight": weight}, expected)


SIGNALS = np.random.default_rng(0).uniform(-100, -30, (60, 5)).round()
SIGNALS[0, 0] = -100


@pytest.mark.parametrize(
    ("target", "mae"),
    [
        ([1, 2, -100, -100, -55], None),
        ([-100] * 20 + [-95, -60, 3], None),
        (np.c_[SIGNALS, np.full((60, 2), -100)], None),
        (SIGNALS, 1),
        (SIGNALS.reshape(2, -1), 1),
    ],
)
def test_minus_100_is_a_mark_where_it_outnumbers_its_neighbours(root, target, mae):
    target = np.array(target, float)
    check_metrics(root, {"pred": target + 1, "target": target}, {"mae": mae})
