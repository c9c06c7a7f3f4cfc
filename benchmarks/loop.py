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
    """No peer is charged for waiting on the other rank, and torchmetrics validates nothing."""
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
    """Nine pairs of evaluations. The CPU time of the Writer's threads is added to its side."""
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


def fingerprint(bench: Bench) -> Iterator[Row]:
    """SHA-256 hashes the same tensors on the host, and `sum` is one plain pass over them.

    One bit is then flipped, which both the hash and the fingerprint must notice.
    """
    for kind, label in (("resnet", "ResNet-50"), ("large", "bfloat16")):
        arguments = bench.folder / kind, kind, bench.scale, 3 * bench.runs
        found = run_module("jobs.fingerprint", *arguments).output
        turns = found["turns"]
        ms = {key: 1000 * statistics.median(turn[key] for turn in turns) for key in turns[0]}
        size = f"{found['values'] / 1e6:,.0f} million weights, {found['bytes'] / 1e6:,.0f} MB"
        added = [turn["close_with"] - turn["close_without"] for turn in turns]
        yield Row(
            f"`close` with `model=`, {label}, {size}, on the {found['device']}",
            f"{ms['close_with']:,.0f} ms",
            f"without: {ms['close_without']:,.1f} ms; SHA-256: {ms['sha256']:,.0f} ms; "
            f"`sum`: {ms['sum']:,.1f} ms",
            spread([1000 * seconds for seconds in added], " ms more"),
        )
    yield Row(
        "one `log` call with `model=`, 64 x 10",
        f"{1000 * ms['log_with']:.3g} µs",
        f"without: {1000 * ms['log_without']:.3g} µs",
        spread([turn["log_with"] / turn["log_without"] for turn in turns], "x the time"),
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
