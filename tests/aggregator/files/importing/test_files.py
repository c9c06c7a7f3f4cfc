"""Files as people save them give the right values, or a message with the cause and the line."""

import bz2
import gzip
import json

import pyarrow as pa
import pytest

from tests.aggregator.files.importing.files import imported, jsonl, refusal, run_import

pytestmark = pytest.mark.slow  # each is quick, but there are many

RECORDS = [{"id": 0, "x": "é\u2028😀", "y": -1.5e-7}, {"id": 1, "x": 'a,;"b', "y": 2.0}]
EXPECTED = {"index": [0, 1], "x": [one["x"] for one in RECORDS], "y": [-1.5e-7, 2.0]}
LINES = jsonl(RECORDS)
TABLE = 'id,x,y\n0,é\u2028😀,-1.5e-07\n1,"a,;""b",2\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a[1]*.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)),
        ("in.jsonl.gz", gzip.compress(LINES[:9].encode()) + gzip.compress(LINES[9:].encode())),
        ("in.json", json.dumps(RECORDS).encode("utf-8-sig")),
        ("in.txt", "".join(json.dumps(one, indent=2, ensure_ascii=False) for one in RECORDS)),
        ("in.csv", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("in.txt", 'id\tx\ty\r0\té\u2028😀\t-1.5E-07\r1\t"a,;""b"\t2'),
        ("in.csv", 'sep=;\nid;x;y\n;;\n0;é\u2028😀;-1.5e-07\n\nid;x;y\n1;"a,;""b";2\n'),
        ("in.csv", TABLE.replace("\n", ",\n")),
        ("in.csv", f"Results,,\n\nMay\n{TABLE}"),
        ("in.csv", 'id;x;y\n0;é\u2028😀;-1,5E-07\n1;"a,;""b";2\n'),
        ("in.csv", f'"Results,\nMay"\n{TABLE}'),
        ("a\\[1]?.gz", gzip.compress(LINES.encode())),
        ("in.csv.gz", gzip.compress(TABLE.encode())),
        ("in.csv", 'id, x, y\n---,---,---\n0, é\u2028😀, -1.5e-07\n1, "a,;""b", 2\n'),
    ],
    ids=range(15),
)
def test_forms_of_one_file(root, name, content):
    assert imported(root, content, name=name) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES[:-9], "line 2: the file ends inside this record"),
        (LINES[:20] + "\n" + LINES, "line 1: this record is not valid JSON"),
        (json.dumps(RECORDS)[:-1], "the array is never closed"),
        (LINES + "\nINFO done\n", "line 4: a record must be a JSON object"),
        (LINES + '{"id": 2, "y": {"a": 1, "a": 2}}', "line 3: the key 'a' is given twice"),
        (
            '{"id": 2, "pred": 0.5}\n{"id": 3, "pred": "NA"}',
            "line 2: column 'pred' now mixes float and str",
        ),
        (LINES + '{"id": 2}\n{"y": 1}', "line 4: the id is missing"),
        (LINES + '{"id": "2"}', "line 3: the id has another type"),
        ('{"id": 1}\n{"id": 1.5}', "line 2: the id is 1.5"),
        ('{"id": {"0": 5, "1": 6}, "x": {"0": 1, "1": 0}}', "one record of whole columns"),
        ('{"id": [5, 6], "x": ["a", "b"]}', "one record of whole columns"),
        (LINES + '{"id": 2, "y": 9007199254740993}', "line 3: column 'y' holds an integer too"),
        ('{"id": 0, "x": [{"a": 0.5}, {"a": -9007199254740993}]}', "line 1: column 'x' holds an"),
        ('{"id": 0, "x": {"a\\u0000b": 1}}', "line 1: column 'x' holds the dict key"),
        ('{"id": 0, "a\\u0000b": 1}', "has the key 'a\\x00b'"),
        ('{"id": 0, "x": "a"}\n{"id": 1, "x": nan}', "line 2: this record is not valid JSON"),
        ('{"id": 1.0}', "line 1: the id is 1.0"),
        ('{"id": 9223372036854775808}', "line 1: the id is 9223372036854775808"),
        ('{"id": 0, "seed": 18446744073709551615}', "line 1: column 'seed' holds a number"),
        ('{"id": 0, "x": "\\ud83d"}', "line 1: column 'x' holds a string that is not valid"),
        ('{"id": 0, "draw": 0}\n{"id": 1}', "line 2: this has no `draw`"),
        ('{"id": 0, "draw": "a"}', "'draw' is reserved"),
        ('{"id": 0, "pred": 1, "target": "1"}', "'target' string [B]. Pass --task, with"),
        ('{"id": 0, "index": 4}', "--rename index=position"),
        ('{"results": []}', "no 'id' for --id. The columns are 'results'"),
        (LINES.encode() + b'{"id": 2, "x": "\xe9"}', "line 3: this is not UTF-8"),
        (LINES.encode("utf-16"), "line 1: this is not UTF-8. Save the file as UTF-8"),
        (gzip.compress(LINES.encode()), "if its name ends in .gz"),
        (bz2.compress(LINES.encode()), "may be compressed with gzip or zstd"),
        ('[{"id": 0}]\n[{"id": 1}]', "or one array of them"),
        ('[{"id": 0}] {"id": 1}', "or one array of them"),
        ('[{"id": 0},\n', "the array is never closed"),
        ('{"id": 0}\n{}', "line 2: the id is missing"),
        ('{"id": 0}\n{"id": 1, "x": [1, 100000000000000000001]}', "line 2: column 'x' holds a"),
        ('{"id": 0, "x": {"a": 1, "a": 2}}', "line 1: the key 'a' is given twice"),
        ('{"id": 0, "a": 1, "A": 2}', "must differ by more than case"),
        (b"PK\x03\x04\x14\x00", "A workbook or any other binary format"),
        (b"PAR1....", "not a whole Parquet file"),
        ("\n", "There are no records"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_json(root, content, message):
    assert message in refusal(root, content)


@pytest.mark.parametrize(("ending", "codec"), [("gz", "gzip"), ("zst", "zstd")])
def test_a_compressed_file_that_is_cut_short(root, ending, codec):
    content = pa.compress(b"id\n" + b"1\n" * 200_000, codec, asbytes=True)
    assert "Truncated" in refusal(root, content[:-3], name=f"in.csv.{ending}")


def test_json_values_stay_as_written(root):
    record = {
        "day": "2020-01-01T00:00:00Z",
        "uuid": "0E984725-C51C-4BF4-9960-E1C80E27ABA0",
        "big": 2**63 - 1,
        "sampling": {"seed": 2**53 + 1, "temperature": 0.7},
        "tokens": {"Yes": 1, "yes": 2},
        'a"; b': {'c" d': ["10:00:00"]},
        "long": "x" * 9_000_000,
    }
    columns = imported(root, jsonl([{"id": 0, "seed": 2**70, **record}]), "--rename", "seed=")
    assert columns == {"index": [0], **{name: [value] for name, value in record.items()}}


def test_a_path_into_lists_of_any_length(root):
    records = [
        {"id": n, "x": x} for n, x in enumerate([[{"a": 1}, {"a": 2}], [], None, [{"a": 3}]])
    ]
    columns = imported(root, jsonl(records), "--rename", "x/-1/a=last", "--rename", "x.1.a=second")
    assert (columns["last"], columns["second"]) == ([2, None, None, 3], [2, None, None, None])


@pytest.mark.parametrize("targets", [[42, 1, 8], [42, "1", 8]])
def test_answers_that_mix_integers_and_text_are_text(root, targets):
    pairs = enumerate(zip([42, 1, "42"], targets, strict=True))
    columns = imported(root, jsonl({"id": n, "pred": a, "target": b} for n, (a, b) in pairs))
    assert (columns["pred"], columns["target"]) == (["42", "1", "42"], ["42", "1", "8"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "2", "2.5"], [1.0, None, 2.0, 2.5]),
        (["", "", "", "late"], ["", "", "", "late"]),
        (["1", "2", "007"], ["1", "2", "007"]),
        (["1", "2", "1e3"], ["1", "2", "1e3"]),
        (["0.5", "1e3", "-inf"], [0.5, 1000, float("-inf")]),
        (["1", "2", "NA"], ["1", "2", "NA"]),
        (["1234567890123456789", ""], [1234567890123456789, None]),
        (["1234567890123456789", "0.5"], ["1234567890123456789", "0.5"]),
        (["9999999999999999999", "1"], ["9999999999999999999", "1"]),
        (["TRUE", "false"], [True, False]),
        (['"[1, 2]"', "[]", "[0.5]"], [[1, 2], [], [0.5]]),
        (["-0", "0.5"], [0.0, 0.5]),
        (["fal\u017fe", "true"], ["fal\u017fe", "true"]),
        (['"[1, ..., 2]"', "[1]"], ["[1, ..., 2]", "[1]"]),
        (["{(): 1}"], ["{(): 1}"]),
        (["[1]", "[citation]"], ["[1]", "[citation]"]),
    ],
)
def test_a_csv_column_has_one_type(root, cells, expected):
    table = "id,x\n" + "".join(f"{at},{cell}\n" for at, cell in enumerate(cells))
    assert imported(root, table, name="in.csv")["x"] == expected


def test_a_header_that_begins_with_a_cell_of_two_lines(root):
    columns = imported(root, '"a\nb",id\n5,0\n6,1\n', name="in.csv")
    assert columns == {"index": [0, 1], "a\nb": [5, 6]}


def test_csv_ids_that_are_equal_as_numbers_stay_apart(root):
    ids = ["007", "1.0", "1.00", "1000", "1e3", "7", "NA"]
    assert imported(root, "id\n" + "\n".join(ids), name="in.csv")["index"] == ids


def test_csv_answers_are_text_on_both_sides(root):
    table = "id,pred,target\n0,42,42\n1,7,007\n2,1.50,half\n"
    assert "line 3 has '007'" in run_import(root, table, name="in.csv").stderr
    assert imported(root, table, name="in.csv")["pred"] == ["42", "7", "1.50"]
    columns = imported(root, "id,pred,target\n0,1e3,1000\n", "--task", "text", name="in.csv")
    assert (columns["pred"], columns["target"]) == (["1e3"], ["1000"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,pred,target\n0,1,1\n1,0,0\n2,NA,1\n", "line 4: column 'pred' has 'NA', beside '1'"),
        ("id,pred,target\n0,0.5,1.5\n1,timeout,2\n", "line 3: column 'pred' has 'timeout'"),
        ("id;pred;target\n0;1,234;1,5\n", "line 2: column 'pred' has '1,234'"),
        ('id,pred,target\n0,"0,5",1\n', "line 2: column 'pred' has '0,5'"),
        ("id,pred,target\n0,1e3,1000\n", "line 2: column 'pred' has '1e3'"),
        ("id,logits,target\n0,[0.1 0.9],1\n", "line 2: column 'logits' has '[0.1 0.9]'"),
        ('id\tx\n0\t"a\n1\tb\n2\tc"\n3\td\n', "line 2: a quote opens here"),
        ("id,x\n0,a\r\n1,b\n", "mixes line ends"),
        ("id,x\n0,a\n".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("id,x,x\n0,1,2\n", "line 1: the header has 'x' twice"),
        ('id,x,y\n0,"a\nb",1\n1,c', "line 4: this row has 2 cells"),
        ('id,x\n0,a\n1,"cut', "line 3: this row is not valid CSV"),
        ("Results, May\nid,x,y\n0,a,b\n", "The header must come first"),
        ("id,x\n0,1\nTotal,1\n", "line 3: the last row's id is 'Total'"),
        ("id,x\n0,a\n,b\n", "line 3: the id is missing"),
    ],
)
def test_bad_csv(root, content, message):
    assert message in refusal(root, content, name="in.csv")
