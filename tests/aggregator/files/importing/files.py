"""Writes records as files, and imports those."""

import json

import pandas as pd
import pyarrow.parquet as pq

from tests.support.jobs import only_result
from tests.support.processes import cli


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def save(path, records):
    if path.suffix == ".jsonl":
        path.write_text(jsonl(records))
    elif path.suffix == ".csv":
        pd.DataFrame(records).to_csv(path, index=False)
    else:
        pd.DataFrame(records).to_parquet(path)
    return path


def run_import(root, content, *flags, name="in.jsonl"):
    file = root.parent / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli("import", file, "--into", root, "--id", "id", *flags)


def imported(root, content, *flags, name="in.jsonl"):
    """The merged predictions, by column."""
    done = run_import(root, content, *flags, name=name)
    assert done.returncode == 0, done.stderr
    return columns_of(only_result(root))


def columns_of(result):
    return pq.read_table(result.predictions).to_pydict()


def refusal(root, content, *flags, name="in.jsonl"):
    done = run_import(root, content, *flags, name=name)
    assert (done.returncode, root.exists()) == (2, False), done
    return done.stderr
