"""A scorer given to `aggregate`: one call a sample, and columns that everything can use."""

import asyncio
import functools
import json
import pickle
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

from aggregator import Scorer, aggregate
from aggregator.custom.scorers.calls import STUCK_SECONDS, Slots
from aggregator.directory.discovery import find_attempts
from aggregator.planning.requests import parse_requests
from aggregator.shards.opening import open_evaluation
from aggregator.verdicts import calling, store
from aggregator.verdicts.early import EarlyScoring
from aggregator.verdicts.named import scorers_in
from aggregator.verdicts.reporting import is_owed_a_retry
from tests.support.evaluations import log
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import cli, eventually, json_lines
from writer.errors import EvaluationFailed
from writer.sidecar.metrics import JobMetrics
from writer.storage.folder import Folder

COLUMNS = {"x": np.arange(7.0), "site": list("aabbaab")}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(calling, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def attempt(root):
    log(root, COLUMNS, 7)  # 3 ranks, so 2 rows are padding
    return root / "eval/0/a"


def counted(answer=lambda sample: sample["x"] * 2, **options):
    def judge(sample):
        scorer.calls.append(sample["index"])
        return answer(sample)

    scorer = Scorer(judge, **options)
    scorer.calls = []
    return scorer


def highest(frame):
    return frame["judge"].max()


@pytest.mark.slow
def test_one_call_a_sample_whatever_is_asked_later(attempt, root, tmp_path):
    only_result(root, "mean:x")
    scorer = counted()
    assert only_result(root, [scorer]).metrics == {"mean:x": 3, "mean:judge": 6}
    result = only_result(root, [scorer, highest], by="site", recompute=True)
    assert [one["metrics"]["highest"] for one in result.slices["site"]] == [10, 12]
    assert scorer.calls == list(range(7))
    unnamed = only_result(root, "sum:judge")
    assert unnamed.metrics["sum:judge"] == 42
    assert unnamed.to_pandas()["judge"].tolist() == (2 * COLUMNS["x"]).tolist()
    (line,) = json_lines(cli("run", root, "--json", "--ci", "--resamples", "5"))
    assert line["intervals"]["mean:judge"] == [2 * end for end in line["intervals"]["mean:x"]]
    cli("export", root, "-o", tmp_path / "out.txt", "--column", "judge")
    assert (tmp_path / "out.txt").read_text().split()[-1] == "12.0"


def test_a_dict_gives_columns_and_the_usual_metrics_that_they_enable(root):
    ids, draws = [("t", n // 2) for n in range(6)], [0, 1] * 3
    columns = {"draw": draws, "pred": list("abaacc"), "target": ["a"] * 6, "x": [1.0] * 6}
    write_ranks(root, [[(ids, columns)]], size=3, draws=2)
    seen = []

    async def tests(sample):
        seen.append(sample)
        right = np.bool_(sample["pred"] == sample["target"])
        return {"correct": right, "why": sample["pred"], "n": {"run": sample["draw"]}}

    result = only_result(root, Scorer(tests))
    assert result.metrics == {"pass@1": 0.5, "mean:correct": 0.5, "mean:n/run": 0.5}
    assert seen[1] == {"index": ("t", 0), "draw": 1, "pred": "b", "target": "a", "x": 1}
    later = only_result(root, "pass@2")
    assert later.metrics["pass@2"] == pytest.approx(2 / 3)
    assert later.to_pandas()["why"].tolist() == columns["pred"]


def test_a_superseded_result_is_scored_only_if_its_folder_is_given(attempt, root):
    only_result(root)
    log(root, {"x": np.ones(7)}, 7, attempt="b")
    scorer = counted()
    assert (only_result(root, scorer).metrics, len(scorer.calls)) == ({"mean:judge": 2}, 7)
    assert only_result(attempt, scorer).metrics["mean:judge"] == 6


def test_verdicts_choose_and_group_rows(attempt, root):
    best, by_half = "mean:x(group=site, pool=best:score)", "mean:x(per=half)"

    def scorer(sign, fails_at=(), **options):
        def answer(sample):
            if sample["index"] in fails_at:
                raise ValueError("no answer")
            return {"score": sign * sample["x"], "half": sample["x"] < 2 - sign}

        return counted(answer, **options), {"per": "site"}

    assert "no answer" in only_result(root, [scorer(1, range(7)), best]).error
    result = only_result(root, [scorer(1, [4]), best, by_half])
    assert all("no verdict for id 4" in result.notes[key] for key in (best, by_half))
    metrics = only_result(root, [scorer(1)]).metrics
    assert (metrics[best], metrics[by_half]) == (5.5, 1.75)
    assert metrics["mean:score(per=site)"] == pytest.approx((10 / 4 + 11 / 3) / 2)
    metrics = only_result(root, [scorer(-1, version="2")]).metrics
    assert (metrics[best], metrics[by_half]) == (1, 2.75)


def test_names(attempt, root):
    result = only_result(root, {"twice": counted(), "one": Scorer(lambda sample: 1)})
    assert result.metrics == {"mean:twice": 6, "mean:one": 1}
    assert only_result(root, Scorer(lambda sample: {"a": 2})).metrics["mean:a"] == 2
    assert only_result(root, Scorer(lambda sample: {"a": 3})).metrics["mean:a"] == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda limit: lambda sample, limit=limit: sample["x"] > limit,
        lambda limit: lambda sample: sample["x"] > limit,
    ],
    ids=["default", "closure"],
)
def test_lambdas_that_differ_in_a_value_have_verdicts_of_their_own(attempt, root, make):
    for limit in (2, 4, 2):
        result = only_result(root, Scorer(make(limit)))
    assert sorted(result.metrics.values()) == [2 / 7, 4 / 7]


def among(calls, sample, allowed):
    calls.append(sample["index"])
    return sample["site"] in allowed


@pytest.mark.parametrize("name", ["among", "named"])
def test_a_partial_is_scored_again_for_other_arguments_after_a_line(attempt, root, caplog, name):
    calls, found, versions = [], [], []
    for allowed in (["a"], ["a", "b"], ["a"]):
        scorer = Scorer(functools.partial(among, calls, allowed=allowed))
        result = only_result(root, scorer if name == "among" else {name: scorer})
        found.append(result.metrics[f"mean:{name}"])
        versions.append(scorer.version)
    assert (found, len(calls)) == ([4 / 7, 1, 4 / 7], 14)
    assert caplog.messages == [
        f"The scorer {name!r} has changed, so scoring '{attempt}' again takes 7 calls. "
        f"version={versions[0]!r} would keep the stored verdicts."
    ]


def test_a_version_pins_the_verdicts(attempt, root):
    calls = []
    first = Scorer(functools.partial(among, calls, allowed=["a"]))
    edited = Scorer(functools.partial(among, calls, allowed=["a", "b"]), version=first.version)
    found = [only_result(root, one).metrics for one in (first, edited)]
    assert (found, len(calls)) == ([{"mean:among": 4 / 7}] * 2, 7)


def test_a_lambda_with_a_version_needs_a_name(attempt, root):
    unnamed = Scorer(lambda sample: 1, version="1")
    assert "A lambda with a version needs a name" in only_result(root, unnamed).error
    assert only_result(root, {"one": unnamed}).metrics == {"mean:one": 1}


def test_a_stored_failure_has_no_key(attempt, root):
    url = "https://me:hunter2@judge.example/v1?key=sesame"

    def judge(sample):
        if sample["index"]:
            raise ConnectionError(f"403 for {url}")
        return url

    note = only_result(root, Scorer(judge, retries=0)).notes["mean:judge"]
    assert "it returned 'https://judge.example/v1'." in note
    assert "it raised ConnectionError: 403 for https://judge.example/v1." in note
    stored = b"".join(file.read_bytes() for file in root.rglob("*") if file.is_file())
    assert (b"hunter2" in stored, b"sesame" in stored) == (False, False)


def test_a_retry_is_owed_after_a_failure_and_after_an_interruption(attempt, root):
    def is_owed():
        folder = Folder.at(attempt)
        return is_owed_a_retry(open_evaluation(folder, folder.list().files))

    def stopping_at_4(error, version):
        def answer(sample):
            if sample["index"] == 4:
                raise error
            return 1

        return counted(answer, version=version, retries=0)

    owed = [is_owed()]
    for version in "12":
        with pytest.raises(KeyboardInterrupt):
            only_result(root, stopping_at_4(KeyboardInterrupt, version))
        owed.append(is_owed())
        for scorer in (stopping_at_4(ValueError, version), counted(version=version)):
            only_result(root, scorer)
            owed.append(is_owed())
    assert owed == [False, True, True, False, True, True, False]


def test_a_result_never_gives_another_versions_verdicts(attempt, root):
    old = only_result(root, counted())
    only_result(root, {"another": counted()})
    assert old.array("judge").mean() == old.metrics["mean:judge"]
    new = only_result(root, counted(lambda sample: sample["x"], version="2"))
    assert new.array("judge").tolist() == COLUMNS["x"].tolist()
    for read in (lambda: old.array("judge"), old.to_pandas):
        with pytest.raises(EvaluationFailed, match="have changed since this result"):
            read()


def test_a_scorer_that_extracts_pred_gives_the_head_its_task(root):
    log(root, {"response": ["A: x", "A: y", "A: z", "A: w"], "target": list("xyqw")}, 4)
    extract = counted(lambda sample: {"pred": sample["response"][3:]})
    result = only_result(root, [extract, "exact_match"])
    assert (result.metrics, result.tasks) == ({"exact_match": 0.75}, {"": "text"})
    assert only_result(root, "token_f1").metrics["token_f1"] == 0.75
    result = only_result(root, counted(lambda sample: 1, version="2"))
    assert (result.metrics["exact_match"], result.tasks) == (None, {})


@pytest.mark.parametrize("column", ["x", "index", "weight"])
def test_a_clash_is_refused_at_the_first_verdict_and_not_stored(attempt, root, column):
    scorer = counted(lambda sample: {column: 1})
    result = only_result(root, scorer)
    assert (result.state, scorer.calls) == ("failed", [0])
    assert f"'judge' gives the column {column!r}" in result.error
    assert only_result(root, counted()).metrics == {"mean:judge": 6}


def test_two_scorers_cannot_share_a_column(attempt, root):
    both = {name: counted(lambda sample: {"good": 1}) for name in "ab"}
    assert "and so does the scorer 'a'" in only_result(root, both).error


def test_no_call_is_made_for_an_evaluation_that_fails(root):
    write_ranks(root, [[([0, 1], {"x": [1.0, 2.0]})]], size=3)
    scorer = counted()
    assert (only_result(root, scorer).state, scorer.calls) == ("failed", [])


def test_a_failing_sample_makes_nulls_and_is_tried_again_alone(attempt, root):
    broken = counted(
        lambda sample: sys.exit("no") if sample["index"] == 4 else sample["x"] * 2, version="1"
    )
    result = only_result(root, [broken, highest, "sum:judge", "mean:x"], by="site")
    assert result.metrics == {"highest": None, "sum:judge": None, "mean:x": 3, "mean:judge": None}
    assert "for id 4. At id 4 it raised SystemExit: no." in result.notes["highest"]
    assert [one["metrics"]["highest"] for one in result.slices["site"]] == [None, None]
    assert sorted(broken.calls) == [0, 1, 2, 3, 4, 4, 4, 5, 6]
    mended = counted(version="1")
    result = only_result(root, mended)
    assert (result.metrics["sum:judge"], result.metrics["mean:judge"]) == (42, 6)
    assert (mended.calls, result.to_pandas()["judge"][4]) == ([4], 8)


def test_it_gives_up_when_everything_fails(attempt, root, monkeypatch):
    monkeypatch.setattr(calling, "GIVE_UP_AFTER", 3)
    broken = counted(lambda sample: [1])
    result = only_result(root, [broken, "pass@1"])
    assert (result.metrics, broken.calls) == ({"mean:judge": None, "pass@1": None}, [0, 1, 2])
    assert "it returned [1]. Return a number" in result.notes["mean:judge"]
    result = only_result(root, [counted(lambda sample: {"correct": True}), "pass@1"])
    assert (result.metrics, result.notes) == ({"pass@1": 1, "mean:correct": 1}, {})


def test_a_new_version_leaves_no_old_number(attempt, root):
    only_result(root, [counted(), highest, "sum:judge", "mean:x"])
    new = counted(lambda sample: sample["x"], version="2")
    result = only_result(root, new)
    assert result.metrics == {"highest": None, "sum:judge": 21, "mean:x": 3, "mean:judge": 3}
    assert "replaced" in result.notes["highest"]
    assert "scorer:judge=2+" in result.signatures["sum:judge"]
    assert (len(new.calls), result.to_pandas()["judge"].sum()) == (7, 21)
    old = counted()
    result = only_result(root, [old, highest])
    assert (result.metrics["highest"], result.notes, old.calls) == (12, {}, [])


def test_damaged_files_are_made_again(attempt, root):
    def damage(pattern):
        (file,) = attempt.glob(pattern)
        data = file.read_bytes()
        file.write_bytes(data[:-40] + bytes(one ^ 1 for one in data[-40:]))

    only_result(root, counted())
    damage(".verdicts/*.parquet")
    assert only_result(root, "sum:judge").metrics == {"mean:judge": 6, "sum:judge": 42}
    damage("scorer.*.json")
    assert only_result(root, "mean:x").metrics["sum:judge"] is None
    scorer = counted()
    assert (only_result(root, scorer).metrics["sum:judge"], scorer.calls) == (42, [])
    damage(".verdicts/*.parquet")
    damage(".verdicts/*.json")
    assert only_result(root).metrics["sum:judge"] is None
    assert (only_result(root, scorer).metrics["sum:judge"], len(scorer.calls)) == (42, 7)


def test_the_files_are_as_specified(attempt, root, monkeypatch):
    monkeypatch.setattr(store, "_JOIN_AT", 3)
    only_result(root, counted())
    files = [json.loads(file.read_text()) for file in attempt.glob(".verdicts/*.json")]
    found = {one["id"]: one["value"] for file in files for one in file["verdicts"]}
    assert (len(files), found) == (3, {n: 2 * n for n in range(7)})
    (record,) = attempt.glob("scorer.*.json")
    name = f"{record.name.split('.')[1]}.{json.loads(record.read_text())['table_crc32']}.parquet"
    logged = [x for f in sorted(attempt.glob("rank*.parquet")) for x in pq.read_table(f)["x"]]
    table = pq.read_table(attempt / ".verdicts" / name)
    assert table["judge"].to_pylist() == [2 * x.as_py() for x in logged]


def test_a_rerun_pays_for_changed_rows_only_and_clean_keeps_verdicts(attempt, root):
    only_result(root, counted())
    log(root, {**COLUMNS, "x": np.array([7.0, *range(1, 7)])}, 7, attempt="b")
    scorer = counted()
    assert (only_result(root, scorer).metrics, scorer.calls) == ({"mean:judge": 8}, [0])
    assert cli("clean", root, "--keep-last", "0").returncode == 0
    assert [*root.rglob("rank*.parquet")] == []
    assert len([*root.glob("eval/0/b/.verdicts/*.json")]) == 1
    assert only_result(root, scorer).metrics == {"mean:judge": 8}
    assert only_result(root, counted(version="2")).metrics == {"mean:judge": None}
    assert (only_result(root).metrics, scorer.calls) == ({"mean:judge": 8}, [0])


def test_concurrency_is_reached_and_never_passed(root):
    log(root, {"x": np.arange(8.0)}, 8)
    together, room = threading.Barrier(4), threading.Semaphore(4)

    def meet(sample):
        assert room.acquire(blocking=False)
        together.wait(60)
        room.release()
        return 1

    assert only_result(root, Scorer(meet, version=1, concurrency=4, retries=0)).metrics == {
        "mean:meet": 1
    }


@pytest.mark.slow
def test_a_late_call_is_given_up_and_a_late_coroutine_is_cancelled(root):
    log(root, {"x": np.arange(1.0)}, 1)
    release, begun, cancelled = (threading.Event() for _ in range(3))

    async def sleeps(sample):
        try:
            begun.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    functions = {"waits": lambda sample: release.wait(), "sleeps": sleeps}
    result = only_result(root, {n: Scorer(f, timeout=0.1, retries=0) for n, f in functions.items()})
    release.set()
    for name in functions:
        assert "did not finish in 0.1 s" in result.notes[f"mean:{name}"]
    assert not begun.is_set() or cancelled.wait(60)  # a busy machine may cancel it unbegun


def test_early_calls_skip_padding_and_survive_wider_types(root):
    ranks = [
        [([0, 2], {"x": [0, 2], "more": [{"a": 1}, {"a": 2}]})],
        [([1, 0], {"x": [1.5, 9.0], "more": [{"b": "c"}, {"a": 1}]})],
    ]
    write_ranks(root, ranks, size=3)
    (found,), scorer = find_attempts(Folder.at(root)), counted()
    early = EarlyScoring(found.folder, scorers_in(parse_requests(scorer)))
    early.offer([file for file in found.files if file.startswith("rank-00001")])
    eventually(lambda: scorer.calls)
    early.offer(found.files)
    eventually(lambda: len(scorer.calls) == 3)
    early.stop(wait=True)
    assert only_result(root, scorer).metrics == {"mean:judge": 7 / 3}
    assert scorer.calls[0] == 1
    assert sorted(scorer.calls) == [0, 1, 2]


def test_evaluations_take_turns_and_pass_a_hung_call():
    now = [0]
    slots = Slots(1, lambda: now[0])
    first = slots.take("a")
    assert not slots.take("b")
    slots.give_back(first)
    assert not slots.take("a")
    assert slots.take("b")
    now[0] += STUCK_SECONDS + 1
    assert not slots.take("b")
    assert slots.take("a")
    assert not slots.take("c")


@Scorer
def decorated(sample):
    return 1


def test_a_job_tells_its_scorers_apart_by_their_functions():
    held = JobMetrics.of([Scorer(highest), Scorer(len)], has_aggregator=True)
    assert held.texts() == ["<job>:highest", "<job>:len"]


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    copy = pickle.loads(pickle.dumps(Scorer(len, version=3, timeout=2)))
    assert (copy({}), copy.version, copy.timeout) == (0, "3", 2)


@pytest.mark.parametrize(
    "options", [{"concurrency": 0}, {"retries": -1}, {"timeout": 0}, {"version": ""}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"A Scorer's {next(iter(options))} must be"):
        aggregate("nowhere", Scorer(len, **options))
