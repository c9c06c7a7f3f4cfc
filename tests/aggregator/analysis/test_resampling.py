"""Intervals and slices of grouped metrics equal SciPy's bootstrap over the groups."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from aggregator.analysis.intervals import Bootstrap
from tests.support.evaluations import columns_of, log, patches
from tests.support.jobs import only_result
from tests.support.processes import cli
from tests.support.references import scipy_interval
from writer import InputError

RESAMPLES = 40
FRAME = patches().assign(right=lambda frame: (frame.probs > 0.5) == frame.target)


@pytest.fixture(autouse=True)
def logged(root, monkeypatch):
    monkeypatch.setattr("aggregator.api.Bootstrap", lambda by: Bootstrap(RESAMPLES, by=by))
    log(root, columns_of(FRAME), len(FRAME))


def over(column, statistic, frame=FRAME):
    """SciPy's interval for a statistic of the list of the groups that were drawn."""
    groups = [part for _, part in frame.groupby(column)]
    return scipy_interval(
        lambda drawn: statistic([groups[at] for at in drawn]),
        np.arange(len(groups)),
        resamples=RESAMPLES,
    )


def auroc(target, scores):
    target, scores = np.asarray(target) == 1, np.asarray(scores)
    return (
        stats.mannwhitneyu(scores[target], scores[~target], method="asymptotic")[0]
        / target.sum()
        / (~target).sum()
    )


def test_group_resamples_whole_groups_and_leaves_other_metrics_alone(root):
    found = only_result(root, {"slides": "auroc(group=slide)", "loss": "mean:loss"}, ci=True)
    slides = FRAME.groupby("slide").mean()
    assert found.intervals == {
        "slides": scipy_interval(auroc, slides.target, slides.probs, resamples=RESAMPLES),
        "loss": scipy_interval(np.mean, FRAME.loss, resamples=RESAMPLES),
    }


@pytest.mark.slow
def test_resample_by_applies_to_every_metric(root):
    def by_patient(rows):
        return rows.groupby("patient")["loss"].mean().mean()

    names = [
        "mean:loss",
        "mean:loss(group=slide)",
        "mean:loss(per=patient)",
        "mean:loss(group=site)",
    ]
    found = only_result(root, [*names, by_patient], resample_by="patient")
    of_patients = over("patient", lambda drawn: np.mean([one.loss.mean() for one in drawn]))
    slides = FRAME.groupby("slide").mean()
    assert found.intervals == {
        "mean:loss": over("patient", lambda drawn: pd.concat(drawn).loss.mean()),
        names[1]: over("patient", lambda drawn: pd.concat(drawn).loss.mean(), slides),
        names[2]: of_patients,
        "by_patient": of_patients,
    }
    assert "several values of 'patient'" in found.notes[f"intervals:{names[3]}"]


def test_per_resamples_within_each_value_or_the_values_that_are_single_samples(root):
    found = only_result(root, "mean:loss(per=site), mean:loss(per=index)", ci=True).intervals
    sizes = FRAME.groupby("site").size()
    shown = ((sizes - 1) / sizes**2).sum() / (1 / sizes).sum()
    strata = stats.bootstrap(
        [part.loss.to_numpy() for _, part in FRAME.groupby("site")],
        lambda *parts: np.mean([part.mean() for part in parts]),
        vectorized=False,
        n_resamples=RESAMPLES,
        batch=1,
        confidence_level=1 - 2 * stats.norm.sf(stats.norm.isf(0.025) / shown**0.5),
        method="percentile",
        rng=np.random.default_rng(0),
    )
    assert found["mean:loss(per=site)"] == pytest.approx(list(strata.confidence_interval))
    assert found["mean:loss(per=index)"] == scipy_interval(np.mean, FRAME.loss, resamples=RESAMPLES)


@pytest.mark.slow
def test_a_metric_that_needs_the_values_of_the_column_keeps_them(root):
    def of_first_patients(rows):
        return rows["loss"][rows["patient"] < 10].mean()

    def by_first_patients(rows):
        return rows[rows["patient"] < 10].groupby("patient")["loss"].mean().mean()

    found = only_result(root, [of_first_patients, by_first_patients], resample_by="patient")
    wanted = over("patient", lambda drawn: of_first_patients(pd.concat(drawn, ignore_index=True)))
    assert found.intervals == {"of_first_patients": wanted}
    assert "intervals:of_first_patients" not in found.notes
    assert "values of `patient`" in found.notes["intervals:by_first_patients"]


@pytest.mark.parametrize("by", ["site", "right"])
def test_a_slice_pools_its_own_rows_whether_or_not_it_cuts_groups(root, by):
    found = only_result(root, {"it": "mean:loss(group=slide)"}, by=by, ci=True).slices[by]
    for one, (_, part) in zip(found, FRAME.groupby(by), strict=True):
        means = part.groupby("slide")["loss"].mean()
        assert one["metrics"] == {"it": pytest.approx(means.mean())}
        assert one["intervals"] == {"it": scipy_interval(np.mean, means, resamples=RESAMPLES)}


def test_compare_pairs_the_groups_and_leads_with_what_changed(root, tmp_path):
    other = FRAME.assign(loss=FRAME.loss + 1 + FRAME.patient / 10)
    log(tmp_path / "other", columns_of(other), len(other), world_size=2)
    names = "auroc(per=patient),accuracy,mean:loss(group=slide)"
    arguments = ["compare", root, tmp_path / "other", "-m", names, "--resamples", RESAMPLES]
    found = json.loads(cli(*arguments, "--json", "--resample-by", "patient").stdout)["metrics"]
    assert list(found) == ["mean:loss(group=slide)", "accuracy", "auroc(per=patient)"]
    slides = other.assign(gap=other.loss - FRAME.loss).groupby("slide").mean()
    wanted = over("patient", lambda drawn: pd.concat(drawn).gap.mean(), slides)
    assert found["mean:loss(group=slide)"]["interval"] == wanted
    lines = cli(*arguments).stdout.splitlines()
    assert [line for line in lines if "auroc" in line] == [
        "Null on both sides: 'auroc(per=patient)'."
    ]


def test_a_column_that_is_not_there_is_refused(root):
    with pytest.raises(InputError, match=r"--resample-by patients names no .* mean 'patient'"):
        only_result(root, resample_by="patients")


def test_one_patient_gets_no_interval_and_the_note_stays_with_its_slice(root):
    found = only_result(root, "accuracy", by="site", resample_by="site")
    assert "accuracy" in found.intervals
    assert "intervals:accuracy" not in found.notes
    for one in found.slices["site"]:
        assert one["intervals"] == {}
        assert "only one value of 'site'" in one["notes"]["intervals:accuracy"]


def test_values_with_too_few_samples_to_draw_within(tmp_path):
    rows = np.arange(60)
    columns = {
        "x": np.sin(rows),
        "lone": np.minimum(rows, 58),
        "pair": rows // 2,
        "ten": rows // 10,
    }
    log(tmp_path / "few", columns, 60)
    names = {name: f"mean:x(per={name})" for name in ("lone", "pair", "ten")}
    found = only_result(tmp_path / "few", names, ci=True)
    assert list(found.intervals) == ["pair", "ten"]
    assert "far too narrow an interval. --resample-by lone" in found.notes["intervals:lone"]
    assert not {"intervals:pair", "intervals:ten"} & found.notes.keys()
    found = only_result(tmp_path / "few", names, resample_by="lone")
    means = pd.Series(columns["x"]).groupby(columns["lone"]).mean()
    assert found.intervals["lone"] == scipy_interval(np.mean, means, resamples=RESAMPLES)


def test_an_interval_within_pairs_is_as_wide_as_the_unbiased_variance_says(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    log(tmp_path / "pairs", {"x": x.ravel(), "pair": np.arange(200) // 2}, 200)
    done = cli("run", tmp_path / "pairs", "-m", "mean:x(per=pair)", "--ci", "--json")
    low, high = json.loads(done.stdout)["intervals"]["mean:x(per=pair)"]
    error = np.sqrt(x.var(axis=1, ddof=1).mean() / x.size)
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.1)


def compared(*folders):
    return json.loads(cli("compare", *folders, "--json", "--resamples", RESAMPLES).stdout)


@pytest.mark.parametrize("other", ["auroc", "accuracy(group=slide)", "accuracy(threshold=0.2)"])
def test_compare_does_not_subtract_two_metrics_that_share_a_name(tmp_path, other):
    for side, metric in (("a", "accuracy"), ("b", other)):
        log(tmp_path / side, columns_of(FRAME), len(FRAME), metrics={"main": metric})
    found = compared(tmp_path / "a", tmp_path / "b")
    assert found["verdict"] == "identical"
    assert found["metrics"]["main"]["a"] == pytest.approx(FRAME.right.mean())
    assert found["metrics"]["main"]["difference"] is None
    assert f"'main' is accuracy in A and {other}" in " ".join(found["findings"])


def test_compare_says_why_groups_that_differ_have_no_interval(tmp_path):
    for side, frame in (("a", FRAME), ("b", FRAME.assign(slide=FRAME.patient))):
        log(tmp_path / side, columns_of(frame), len(frame), metrics="mean:loss(group=slide)")
    found = compared(tmp_path / "a", tmp_path / "b")
    assert found["metrics"]["mean:loss(group=slide)"]["interval"] is None
    assert "group the shared rows differently" in " ".join(found["findings"])
