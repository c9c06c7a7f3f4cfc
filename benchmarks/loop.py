"""What logging costs the evaluation loop. The work itself is in `benchmarks.jobs`."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks.measure import (
    PROGRAMS,
    Bench,
    Row,
    require_agreement,
    run_module,
    run_process,
    spread,
)

_PEERS = {
    "torchmetrics-five": "torchmetrics, five metrics",
    "torchmetrics-accuracy": "torchmetrics, accuracy",
    "gather": "`all_gather_object`",
}


def held_time(bench: Bench) -> Iterator[Row]:
    launcher = [PROGRAMS / "torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "benchmarks.jobs.held"]
    for size, classes in ((bench.scaled(50_000, 2048), 1000), (bench.scaled(1_000_000, 2048), 10)):
        command = [*launcher, bench.folder / str(classes), size, classes, bench.runs]
        runs = run_process(command, {"OMP_NUM_THREADS": "1"}).output
        shape, ours = f"{size:,} x {classes:,}", runs["gatherless"]
        held = statistics.median(run["held_us"] for run in ours)
        for name, label in _PEERS.items():
            require_agreement(ours[0]["answers"], runs[name][0]["answers"], 1e-4)
            theirs = [run["held_us"] for run in runs[name]]
            ratios = [peer / run["held_us"] for peer, run in zip(theirs, ours, strict=True)]
            against = f"{label}: {statistics.median(theirs):,.0f} µs"
            yield Row(
                f"loop held a batch, {shape}", f"{held:,.0f} µs", against, spread(ratios, "x")
            )
        calls = [run["call_us"] for run in ours]
        clone = statistics.median(run["call_us"] for run in runs["clone"])
        yield Row(f"one `log` call, {shape}", spread(calls, " µs"), f"cloning: {clone:.3g} µs", "")


def whole_evaluation(bench: Bench) -> Iterator[Row]:
    found = run_module("jobs.resnet", bench.folder, bench.scaled(20), 3 * bench.runs).output
    pairs = found["pairs"]
    seconds = {side: statistics.median(pair[side] for pair in pairs) for side in pairs[0]}
    slower = [100 * (pair["logging"] / pair["nothing"] - 1) for pair in pairs]
    yield Row(
        f"a whole ResNet-18 evaluation, on the {found['device']}",
        f"{seconds['logging']:.3g} s, {seconds['writer'] / seconds['logging']:.2%} in the Writer",
        f"logging nothing: {seconds['nothing']:.3g} s",
        spread(slower, "% slower"),
    )


def writer_memory(bench: Bench) -> Iterator[Row]:
    sizes = [1, bench.scaled(1000), bench.scaled(4000)]
    base, short, long = (
        run_module("jobs.flood", bench.folder / str(n), sizes[n]) for n in range(3)
    )
    growth = [run.peak_mib - base.peak_mib for run in (short, long)]
    yield Row(
        f"writer memory, {sizes[2] / 1000:g} GB logged faster than the disk takes it",
        f"{growth[1]:.0f} MiB more",
        f"{sizes[1] / 1000:g} GB: {growth[0]:.0f} MiB more",
        f"{long.output['megabytes_a_second']:,.0f} MB/s",
    )
