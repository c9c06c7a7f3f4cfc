"""Queries, joins, and the files that evaluation harnesses write."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.aggregator.files.importing.files import imported, jsonl, refusal, run_import, save
from tests.support.jobs import only_result
from tests.support.processes import cli, json_lines

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[4] / "docs" / "import.md"
ANSWERS = jsonl({"id": n, "pred": pred} for n, pred in enumerate(["a", "b", None, "d", "e"]))


def import_as_documented(root, row, content):
    name, *flags = shlex.split(re.search(rf"\| {row} \| `(.*)` \|", PAGE.read_text())[1])
    (root.parent / name).write_text(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root.parent)
        done = cli("import", name, "--into", root, *flags)
    assert done.returncode == 0, done.stderr


def as_documented(root, row, content):
    import_as_documented(root, row, content)
    return only_result(root).to_pandas()


@pytest.mark.parametrize("flags", [[], ["--query", 'from "in" full join "the key.v1" using (id)']])
def test_an_answer_key_is_joined(root, flags):
    key = [{"id": n, "target": "abcxe"[n]} for n in (3, 0, 4, 2, 1)]
    columns = imported(root, ANSWERS, save(root.parent / "the key.v1.jsonl", key), *flags)
    assert (columns["pred"], columns["target"]) == (["a", "b", None, "d", "e"], [*"abcxe"])


def test_a_csv_key_is_text_where_the_answers_are(root):
    key = save(root.parent / "key.csv", [{"id": 1, "target": 4}])
    answers = jsonl([{"id": "1", "choices": [{"text": "4"}]}])
    columns = imported(root, answers, key, "--rename", "choices/0/text=pred")
    assert (columns["index"], columns["pred"], columns["target"]) == (["1"], ["4"], ["4"])


def test_an_id_that_the_key_lacks_is_pointed_out(root):
    key = save(root.parent / "key.csv", [{"id": n, "target": "a"} for n in (0, 1, 2, 4)])
    assert "no 'target'. The first is id 3" in run_import(root, ANSWERS, key).stderr


def test_no_answer_is_not_filled_in_by_a_repeat(root):
    assert "line 6: this has another 'pred'" in refusal(root, ANSWERS + '{"id": 2, "pred": "c"}')


def test_a_spare_column_of_mixed_types_is_text(root):
    values = [42, 1, "42", [-1.5, False], None]
    columns = imported(root, jsonl({"id": n, "x": x} for n, x in enumerate(values)))
    assert columns["x"] == ["42", "1", "42", "[-1.5, false]", None]


def test_labels_saved_as_floats(root):
    table = "id,pred,target\n0,1.0,1.0\n1,0.0,1.0\n"
    imported(root, table, name="in.csv")
    assert only_result(root).metrics["accuracy"] == 0.5
    imported(root, table + "2,0.5,0.0\n", name="in.csv")
    assert only_result(root).tasks == {"": "regression"}


def test_a_coco_results_file(root):
    boxes = [
        {"image_id": n // 2, "category_id": n, "bbox": [1, 2, 3, 4.5], "score": 0.5}
        for n in range(3)
    ]
    (root.parent / "instances.json").write_text(
        json.dumps({"images": [{"id": n} for n in range(3)]})
    )
    table = as_documented(root, "COCO results", json.dumps(boxes))
    assert [list(row["labels"]) for row in table["pred"]] == [[0, 1], [2], []]
    assert only_result(root).tasks == {"": "detection"}


def test_dicts_whose_keys_are_data(root):
    said = refusal(root, jsonl([{"id": 0, "x": dict.fromkeys(range(1001), 1)}]))
    assert "over 1,000 different keys" in said


def test_a_header_in_capitals(root):
    columns = imported(root, "ID,PRED,TARGET\n0,1,0\n", name="in.csv")
    assert columns == {"index": [0], "pred": [1], "target": [0]}


def test_a_query_changes_no_value(root):
    record = {"id": "007", "day": "2020-01-01T00:00:00Z", "n": 2**53 + 1, "x": [{"a": 0.1}]}
    query = 'select a.*, 0.5 as half from "in" a join "in" b using (id)'
    expected = {"index": record["id"], **record, "half": 0.5}
    del expected["id"]
    columns = imported(root, jsonl([record]), "--query", query)
    assert columns == {name: [value] for name, value in expected.items()}


def test_a_query_reads_csv_ids_as_a_plain_import_does(root):
    table = "id,correct\n1.1,1\n1.10,0\n"
    query = 'select id::text as id, correct, row_number() over (partition by id) as draw from "in"'
    assert "summary" in refusal(root, table + "Total,1\n", "--query", query, name="in.csv")
    columns = imported(root, table, "--query", query, name="in.csv")
    assert (columns["index"], columns["draw"]) == (["1.1", "1.10"], [1, 1])


@pytest.mark.parametrize("ids", [("1.1", "1.10"), ("1.10", "1.1"), ("7", "007"), ("007", "7")])
@pytest.mark.parametrize(
    ("header", "joined"),
    [
        ("QID", '"in" on key.k = qid and pred >= 0'),
        ("k", '"in" using (k)'),
        ("a", '(select b as c, pred from (select a::text as b, pred from "in")) on k = c'),
        ("a", 'lateral (from "in" where a = k) on true'),
    ],
)
def test_a_join_compares_csv_keys_as_they_are_written(root, ids, header, joined):
    (key := root.parent / "key.csv").write_text("k,target\n{},1\n{},1\n".format(*ids))
    query = f"select k as id, pred, target from key left join {joined}"
    columns = imported(root, f"{header},pred\n{ids[0]},1\n", key, "--query", query, name="in.csv")
    assert dict(zip(columns["index"], columns["pred"], strict=True)) == {ids[0]: 1, ids[1]: None}


@pytest.mark.parametrize(
    "query",
    [
        'select id from "in" join key on code = n',
        'select id from "in" join key on code::text = n',
        'select id from "in" join key on trim(code) = coalesce(n, 0)',
        'select id from "in" join (select n as code from key) using (code)',
        'create table joined as select id from "in" join key on code = n; from joined',
    ],
)
def test_text_is_not_compared_with_a_number_unasked(root, query):
    key = save(root.parent / "key.csv", [{"n": 7}])
    records = jsonl([{"id": 0, "code": "007"}])
    assert "compares text with a number" in refusal(root, records, key, "--query", query)


@pytest.mark.parametrize("cast", ["code::double", "CAST (code as int)", "try_cast(code as bigint)"])
def test_text_is_compared_with_a_number_on_request(root, cast):
    key = save(root.parent / "key.csv", [{"n": 7}])
    query = f"create table t as from \"in\" join key on {cast} = n where n = '7'; from t"
    assert imported(root, jsonl([{"id": 0, "code": "007"}]), key, "--query", query)["n"] == [7]


def test_a_join_leaves_other_numbers_as_numbers(root):
    query = 'from "in" join (select id, max(x) as x from "in" group by id) using (id, x)'
    assert imported(root, "id,x\n0,9.5\n0,10.50\n", "--query", query, name="in.csv")["x"] == [10.5]


def test_a_query_reads_a_renamed_id_as_one(root):
    flags = ["--rename", "qid=id", "--query", 'from "in"']
    assert imported(root, "qid,x\n1.1,1\n1.10,1\n", *flags, name="in.csv")["index"] == [
        "1.1",
        "1.10",
    ]


def test_a_query_may_make_the_id(root):
    query = 'select n + 1 as id, correct from "in"'
    assert imported(root, "n,correct\n0,1\n1,0\n", "--query", query, name="in.csv")["index"] == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("from absent", "The tables are 'in'"),
        ('select id, pred, pred from "in"', "must differ"),
        ('from "in" where id > 9', "no records in the result"),
        ("create table t (a int)", "no records in the result"),
        ("from read_csv('other.csv')", "disabled"),
        pytest.param(f"select 1{'+1' * 600}", "cannot be parsed", id="deep"),
    ],
)
def test_bad_queries(root, query, message):
    assert message in refusal(root, ANSWERS, "--query", query)


@pytest.mark.parametrize("content", ["Yes", [{"text": "Yes"}]])
def test_an_inspect_log(root, content):
    samples = [
        {
            "id": n,
            "epoch": 1,
            "scores": {"match": {"value": value}},
            "content": content if n else "",
        }
        for n, value in enumerate("CIC")
    ]
    table = as_documented(root, "an Inspect log", json.dumps({"samples": samples}))
    assert table["correct"].tolist() == [True, False, True]


def test_samples_of_lm_evaluation_harness(root):
    records = jsonl(
        {"doc_id": n, "target": "9", "resps": [[[-5.5, False]]], "acc": float(n == 0)}
        for n in range(4)
    )
    assert as_documented(root, "lm-evaluation-harness's samples", records)["acc"].mean() == 0.25


def test_results_of_mmlu_pro(root):
    records = [{"question_id": n, "pred": x, "answer": "D"} for n, x in enumerate(["D", None])]
    as_documented(root, "MMLU-Pro's results", json.dumps(records))
    assert only_result(root).metrics["exact_match"] == 0.5


def test_generations_are_numbered(root):
    records = jsonl({"task_id": f"t{n % 2}", "passed": n == 0} for n in range(4))
    table = as_documented(root, "several generations a task", records)
    assert (table["draw"].tolist(), table["passed"].sum()) == ([1, 2, 1, 2], 1)


def test_each_filter_has_its_own_figure(root):
    records = jsonl(
        {"doc_id": n, "filter": name, "target": "9", "acc": n < right, "resps": [[-1.5, False]]}
        for name, right in (("loose", 3), ("strict", 1))
        for n in range(4)
    )
    as_documented(root, "the same, with several filters", records)
    (result,) = json_lines(cli("run", root, "--metrics", "mean:acc", "--by", "index/1", "--json"))
    found = {one["value"]: one["metrics"]["mean:acc"] for one in result["slices"]["index/1"]}
    assert found == {"loose": 0.75, "strict": 0.25}


@pytest.mark.parametrize(
    ("file", "row", "metric", "samples", "value"),
    [
        ("lm_eval_asdiv.jsonl", "lm-evaluation-harness's samples", "mean:acc", 50, 0.92),
        ("lm_eval_mathqa.jsonl", "lm-evaluation-harness's samples", "mean:acc", 16, 0.125),
        ("inspect_log.json", "an Inspect log", "mean:correct", 3, 2 / 3),
        ("mmlu_pro_history.json", "MMLU-Pro's results", "exact_match", 381, 265 / 381),
    ],
)
def test_real_files_give_their_own_scores(root, data, file, row, metric, samples, value):
    as_documented(root, row, (data / "harness" / file).read_text())
    result = only_result(root, [metric])
    assert (result.samples, result.metrics[metric]) == (samples, pytest.approx(value, abs=1e-15))
    if file == "lm_eval_asdiv.jsonl":
        error = only_result(root, ["stderr:acc"]).metrics["stderr:acc"]
        assert error == pytest.approx(0.0387561713321444, abs=1e-15)


def test_real_coco_results_score_as_in_pycocotools(root, data):
    truth = shutil.copy(data / "coco/instances_val2014_100.json", root.parent / "instances.json")
    boxes = (data / "coco/instances_val2014_fakebbox100_results.json").read_text()
    import_as_documented(root, "COCO results", boxes)
    (config := root.parent / "config.toml").write_text('ground_truth = "instances.json"')
    found = only_result(root, ["coco(box_format=xywh)"], config=config)
    assert found.state == "complete", found.error
    assert sum(len(row["labels"]) == 0 for row in found.to_pandas()["pred"]) == 1
    expected = COCO(truth)
    peer = COCOeval(expected, expected.loadRes(json.loads(boxes)), "bbox")
    for stage in (peer.evaluate, peer.accumulate, peer.summarize):
        stage()
    assert list(found.metrics.values())[:12] == pytest.approx(list(peer.stats), abs=1e-12)
