"""`aggregator import` of a gigabyte of JSONL, beside DuckDB's plain copy of it to Parquet."""

from __future__ import annotations

import json
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import PROGRAMS, Bench, Row, Run, in_child, race, run_process

_CHARACTERS = 1000
_COUNT = "import sys, duckdb; print(len(duckdb.read_parquet(sys.argv[1])))"
_COPY = """
import sys, duckdb
duckdb.read_json(sys.argv[1]).write_parquet(sys.argv[2], compression="zstd")
"""


def write_records(file: Path, count: int) -> None:
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=2 + n % 8)) for n in range(5000)]
    prose = " ".join(chance.choices(words, k=2_000_000))
    with file.open("w") as lines:
        for n in range(count):
            at = chance.randrange(len(prose) - _CHARACTERS)
            record = {"id": n, "pred": n % 4, "target": n % 3, "text": prose[at : at + _CHARACTERS]}
            lines.write(json.dumps(record) + "\n")


def jsonl(bench: Bench) -> Iterator[Row]:
    file, out, count = bench.folder / "in.jsonl", bench.folder / "out", bench.scaled(1_000_000)
    in_child(write_records, file, count)

    def timed(*command: object) -> Run:
        out.mkdir()
        run = run_process(command, parse=bytes)
        rows = run_process([sys.executable, "-c", _COUNT, out / "**/*.parquet"]).output
        shutil.rmtree(out)
        return Run(run.seconds, run.peak_mib, {"rows": rows})

    yield race(
        f"importing {count:,} records, {file.stat().st_size / 1e9:.2f} GB of JSONL",
        lambda: timed(PROGRAMS / "aggregator", "import", file, "--into", out, "--id", "id"),
        "DuckDB's copy to Parquet",
        lambda: timed(sys.executable, "-c", _COPY, file, out / "copy.parquet"),
        runs=bench.runs,
        tolerance=0,
    )
