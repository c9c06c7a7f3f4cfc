"""The table of runs equals pandas and SciPy, and gives no number that would mislead."""

import shlex

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from aggregator import aggregate, table
from tests.support.docs import BLOCKS, check_blocks_were_run
from tests.support.jobs import write_ranks
from tests.support.processes import cli

MMLU, GSM8K = "mmlu/accuracy", "gsm8k/exact_match"


def write(root, name, metric, columns, ids=None, size=None, **options):
    count = len(next(iter(columns.values())))
    batch = np.arange(count) if ids is None else ids, columns
    write_ranks(root, [[batch]], size=size or count, name=name, metrics=[metric], **options)


def answer(root, name, right, metric="accuracy", more=(), **options):
    target = np.arange(len(right)) % 3
    columns = {"pred": np.where(right, target, (target + 1) % 3), "target": target}
    if metric == "exact_match":
        columns = {key: [f"a{n}" for n in values] for key, values in columns.items()}
    write(root, name, metric, {**columns, **dict(more)}, **options)


def marks(size, share, seed=0):
    return np.random.default_rng(seed).random(size) < share


def mcnemar(a, b):
    return stats.binomtest(int((b & ~a).sum()), int((a != b).sum())).pvalue


def test_it_equals_pandas_and_scipy_and_the_docs_commands_run(tmp_path):
    shares, right = {("base", 0): 0.5, ("tuned", 1): 0.8, ("tuned", 2): 0.2}, {}
    for seed, ((run, step), share) in enumerate(shares.items()):
        for at, title in enumerate((GSM8K, MMLU)):
            name, metric = title.split("/")
            right[step, title] = marks(100, share, 2 * seed + at)
            answer(tmp_path / "evals" / run, name, right[step, title], metric, step=step)
    found = table(tmp_path / "evals", baseline="base")
    assert list(zip(found.run, found.step, strict=True)) == [*shares]
    for (step, title), own in right.items():
        assert found[title][step] == pytest.approx(pd.Series(own).mean())
        assert found[f"{title} stderr"][step] == pytest.approx(stats.sem(own))
        if step:
            assert found[f"{title} p"][step] == pytest.approx(mcnemar(right[0, title], own))
    assert [*found.average] == pytest.approx([*found[[GSM8K, MMLU]].mean(axis=1)])
    errors = np.hypot(found[f"{GSM8K} stderr"], found[f"{MMLU} stderr"]) / 2
    assert [*found["average stderr"]] == pytest.approx([*errors])
    both = [np.append(right[step, GSM8K], right[step, MMLU]) for step in (0, 1)]
    assert found["average p"][1] == pytest.approx(mcnemar(*both))
    assert [*found["average verdict"]] == [None, "better", "worse"]

    (code,) = [one.code for one in BLOCKS if one.page.name == "table.md"]
    done = [cli(*shlex.split(line)[1:], cwd=tmp_path) for line in code.splitlines()]
    check_blocks_were_run(__file__, [code])
    cell = f"{found[MMLU][1]:.4f} ± {found[f'{MMLU} stderr'][1]:.4f}"
    assert ([one.returncode for one in done], cell in done[0].stdout) == ([0, 0, 0], True)
    assert f"| {cell} ▲ |" in (tmp_path / "table.md").read_text("utf-8")
    assert cell.replace("±", r"$\pm$") in (tmp_path / "table.tex").read_text("utf-8")


def test_errors_follow_draws_groups_and_parts(root):
    right, rows = marks(60, 0.6), np.arange(60)
    score, part = right + rows / 50, np.minimum(rows // 10, 2)
    drawn = {"score": score, "draw": rows % 4}
    write(root, "draws", "mean:score", drawn, ids=rows // 4, size=15, draws=4)
    write(root, "group", "mean:score(group=part)", {"score": score, "part": part})
    answer(root, "per", right, "accuracy(per=part)", {"part": part})
    errors = table(root).filter(like="stderr").iloc[0].tolist()
    assert errors[:3] == pytest.approx(
        [
            pd.Series(score).groupby(rows // 4).mean().sem(),
            pd.Series(score).groupby(part).mean().sem(),
            np.linalg.norm(pd.Series(1.0 * right).groupby(part).sem()) / 3,
        ]
    )


def test_a_metric_that_is_no_mean_is_resampled_and_lower_is_better(root):
    errors = np.random.default_rng(0).normal(size=50)
    for run, scale in (("a", 1), ("b", 0.5), ("c", 1)):
        write(root / run, "fit", "rmse", {"pred": scale * errors, "target": np.zeros(50)})
    found = table(root, baseline="a:0")
    expected = stats.bootstrap(
        (errors,),
        lambda x, axis: np.sqrt(np.mean(x**2, axis)),
        n_resamples=1000,
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    assert found["fit/rmse stderr"][0] == pytest.approx(expected.standard_error)
    assert [*found["average verdict"]] == [None, "better", "not told apart"]


@pytest.mark.parametrize("change", ["count", "targets", "ids", "recipe"])
def test_an_unlike_cell_takes_its_column_out_of_every_average(root, change):
    values = {"pred": np.arange(30) % 2, "target": np.arange(30) % 3}
    for run, share in (("a", 0.3), ("b", 0.9)):
        answer(root / run, "gsm8k", marks(40, share))
    write(root / "a", "mmlu", "accuracy", values, ids=[f"q{n}" for n in range(30)])
    ids = [f"q{n + (change == 'ids')}" for n in range(20 if change == "count" else 30)]
    values = {key: one[: len(ids)] for key, one in values.items()}
    if change == "targets":
        values["target"] = values["target"][::-1].copy()
    metrics = {"accuracy": "f1_macro"} if change == "recipe" else ["accuracy"]
    batch = [[(ids, values)]]
    write_ranks(root / "b", batch, size=len(ids), name="mmlu", metrics=metrics)
    found = table(root, baseline="a")
    mark = "other recipe" if change == "recipe" else "other samples"
    assert ([*found[f"{MMLU} mark"]], found[f"{MMLU} verdict"][1]) == ([None, mark], None)
    assert [*found.average] == [*found["gsm8k/accuracy"]]
    assert cli("table", root).stdout.count("†") == 1


def test_a_metric_under_its_own_name_is_the_same_recipe(root):
    batch = [[(np.arange(9), {"pred": np.arange(9) % 2, "target": np.arange(9) % 3})]]
    for run, metrics in (("a", {"accuracy": "accuracy"}), ("b", ["accuracy"])):
        write_ranks(root / run, batch, size=9, name="mmlu", metrics=metrics)
    assert [*table(root)[f"{MMLU} mark"]] == [None, None]


def test_a_sections_own_metric_leads_and_keeps_its_name(root, tmp_path):
    batch = [[(np.arange(3), {"pred": np.arange(3.0), "target": np.zeros(3)})]]
    for name in ("own", "other"):
        write_ranks(root, batch, size=3, name=name)
    (config := tmp_path / "c.toml").write_text(
        'metrics = { rmse = "rmse", error = "mse" }\nevaluations.own.metrics = { error = "mae" }'
    )
    found = table(root, config=config)
    assert (found["own/error"][0], "other/rmse" in found) == (1, True)


def test_evaluations_in_every_state(root):
    right = marks(30, 0.5)
    answer(root / "cleaned", "mmlu", right, step=0)
    answer(root / "cleaned", "mmlu", right | True, step=1)
    aggregate(root)
    cli("clean", root, "--keep-last", "1")
    answer(root / "failed", "mmlu", right, size=31)
    answer(root / "redone", "mmlu", right | True, attempt="a")
    answer(root / "redone", "mmlu", right, attempt="b")
    answer(root / "trial", "mmlu", right[:9])
    answer(root / "unfinished", "mmlu", right)
    next((root / "unfinished").rglob("*.marker.json")).unlink()
    found = table(root, baseline="redone")
    expected = [None, None, "failed", None, "other samples", "unfinished"]
    assert [*found[f"{MMLU} mark"]] == expected
    averages = [right.mean(), 1, np.nan, right.mean(), np.nan, np.nan]
    assert [*found.average] == pytest.approx(averages, nan_ok=True)
    assert [*found["average stderr"].notna()] == [False, True, False, True, False, False]
    assert [*found["average verdict"]] == [None, "better", None, None, None, None]
    assert (cli("table", root).returncode, cli("table", root / "unfinished").returncode) == (1, 3)


def test_the_average_takes_one_direction_and_one_metric_of_a_name(root):
    answer(root, "mmlu", marks(30, 0.5), "accuracy,accuracy(per=target)")
    write(root, "fit", "mse", {"pred": np.arange(9.0), "target": np.zeros(9)})
    found = table(root, "fit,mmlu/accuracy,accuracy(per=target)")
    assert found.average[0] == found[MMLU][0]
    assert "leaves out fit/mse, mmlu/accuracy(per=target)." in found.attrs["notes"][0]


def test_names_stay_text_and_bad_input_is_named(root, tmp_path):
    answer(root / "=a|b_&%<i>", "@c", marks(9, 0.5))
    for ending in ("md", "csv", "tex"):
        assert cli("table", root, "-o", tmp_path / f"t.{ending}").returncode == 0
    assert r"| =a\|b\_\&%\<i\> | 0 |" in (tmp_path / "t.md").read_text("utf-8")
    latex = r"=a\textbar{}b\_\&\%\textless{}i\textgreater{} & 0 &"
    assert latex in (tmp_path / "t.tex").read_text("utf-8")
    sheet = pd.read_csv(tmp_path / "t.csv")
    assert (sheet.run[0], sheet["'@c/accuracy"][0]) == (
        "'=a|b_&%<i>",
        pytest.approx(marks(9, 0.5).mean()),
    )
    for flag, said in (("-m", "@c/accuracy"), ("--baseline", "RUN:STEP"), ("-o", ".tex")):
        done = cli("table", root, flag, "nothing", cwd=tmp_path)
        assert (done.returncode, said in done.stderr) == (2, True)


def test_latex_spells_out_what_its_default_font_would_refuse_or_change(root, tmp_path):
    write(root / "e\u0301ą\u03b2'", "fit", "mean:reward", {"reward": -np.ones(3)})
    assert cli("table", root, "-o", tmp_path / "t.tex").returncode == 0
    row = r"é{\fontencoding{T1}\selectfont\k{a}}$\beta$\textquotesingle{} & 0 & $-$1.0000"
    assert row in (tmp_path / "t.tex").read_text("utf-8")


def test_points_out_of_100_are_not_averaged_with_shares(root):
    texts = ["the cat sat on the mat", "a dog ran in the park"]
    write_ranks(
        root,
        [[([0, 1], {"pred": texts, "target": texts})]],
        size=2,
        name="translation",
        metrics="bleu",
    )
    write_ranks(
        root,
        [[([0, 1], {"pred": ["4", "5"], "target": ["4", "6"]})]],
        size=2,
        metrics="exact_match",
    )
    cli("run", root)
    done = cli("table", root)
    assert "Every average leaves out translation" in done.stderr
    assert done.stdout.splitlines()[1].split("\t")[-1] == "0.5000 ± 0.5000"


def test_a_pattern_that_the_extraction_does_not_read_is_no_other_recipe(root, tmp_path):
    metric, config = "exact_match(extract=number)", tmp_path / "suite.toml"
    config.write_text("options = { pattern = 'A: (.+)' }")
    for run in ("base", "tuned"):
        write(root / run, "sums", metric, {"pred": ["A: 4", "A: 5"], "target": ["4", "6"]})
    aggregate(root / "base")
    aggregate(root / "tuned", config=config)
    found = table(root, baseline="base")
    assert [*found[f"sums/{metric} verdict"]] == [None, "not told apart"]


def test_it_says_which_cell_has_failed_requests_and_how_to_fill_an_empty_one(root):
    write(root / "base", "sums", "exact_match", {"pred": ["4", None], "target": ["4", "6"]})
    write(root / "tuned", "sums", "token_f1", {"pred": ["4", "6"], "target": ["4", "6"]})
    failed, empty, *_ = table(root, "sums/exact_match").attrs["notes"]
    assert failed.startswith("In base:0, sums/exact_match: No answer (None) counts as a wrong")
    assert "1 of 2 rows" in failed
    assert empty.startswith("In tuned:0, sums/exact_match: It has not been computed. Pass --config")
