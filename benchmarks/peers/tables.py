"""From the same shards to the same metrics, with no checksums and no checks of the repeats."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

_EPSILON = 2.0**-23  # scikit-learn's clipping, for float32


def pandas_wide(files: list[str]) -> dict[str, Any]:
    import numpy as np
    import pandas as pd
    from scipy.special import softmax
    from sklearn import metrics

    frame = pd.read_parquet(files).drop_duplicates("index")  # type: ignore[call-overload]
    logits = np.frombuffer(b"".join(frame["logits"]), np.float32).reshape(len(frame), -1)
    target, pred = frame["target"].to_numpy(), logits.argmax(axis=1)
    probs = softmax(logits.astype(np.float64), axis=1)
    return {
        "accuracy": metrics.accuracy_score(target, pred),
        "accuracy@5": metrics.top_k_accuracy_score(target, logits, k=5),
        "f1_macro": metrics.f1_score(target, pred, average="macro"),
        "log_loss": metrics.log_loss(target, probs),
        "auroc": metrics.roc_auc_score(target, probs, multi_class="ovr"),
    }


def pandas_tall(files: list[str]) -> dict[str, Any]:
    import pandas as pd
    from sklearn import metrics

    frame = pd.read_parquet(files).drop_duplicates("index")  # type: ignore[call-overload]
    target, probs = frame["target"].to_numpy(), frame["probs"].to_numpy()
    return {
        "accuracy": metrics.accuracy_score(target, probs > 0.5),
        "log_loss": metrics.log_loss(target, probs),
        "auroc": metrics.roc_auc_score(target, probs),
    }


def pandas_groups(files: list[str]) -> dict[str, Any]:
    import numpy as np
    import pandas as pd
    from sklearn import metrics

    frame = pd.read_parquet(files).drop_duplicates("index")  # type: ignore[call-overload]
    slides = frame.groupby("slide")[["target", "probs"]].mean()
    target, probs = frame["target"], frame["probs"].astype(float).clip(_EPSILON, 1 - _EPSILON)
    frame["right"], frame["pred"] = (probs > 0.5) == target, probs > 0.5
    frame["loss"] = -np.log(np.where(target, probs, 1 - probs))
    frame["ranks"] = frame.groupby("user")["probs"].rank() * target
    frame["hits"], frame["rows"] = frame["pred"] * target, 1
    users = frame.drop(columns="slide").groupby("user").sum()
    positives, negatives = users["target"], users["rows"] - users["target"]
    spreads = np.sqrt(positives * negatives * users["pred"] * (users["rows"] - users["pred"]))
    beaten = users["ranks"] - positives * (positives + 1) / 2
    return {
        "accuracy(group=slide)": metrics.accuracy_score(slides["target"], slides["probs"] > 0.5),
        "log_loss(group=slide)": metrics.log_loss(slides["target"], slides["probs"]),
        "auroc(group=slide)": metrics.roc_auc_score(slides["target"], slides["probs"]),
        "accuracy(per=user)": (users["right"] / users["rows"]).mean(),
        "log_loss(per=user)": (users["loss"] / users["rows"]).mean(),
        "mcc(per=user)": (
            (users["rows"] * users["hits"] - users["pred"] * positives) / spreads
        ).mean(),
        "auroc(per=user)": (beaten / (positives * negatives)).mean(),
        "f1_binary(per=user)": (2 * users["hits"] / (users["pred"] + positives)).mean(),
    }


def duckdb_tall(files: list[str], limit: str | None = None) -> dict[str, Any]:
    import duckdb

    if limit:
        duckdb.execute("set memory_limit = ?", [limit])
        duckdb.execute("set temp_directory = ?", [str(Path(files[0]).parent / "duckdb")])
        duckdb.execute("set preserve_insertion_order = false")
    query = """
        with samples as (
            select any_value(probs) as p, any_value(target) as y
            from read_parquet($files) group by index
        ), by_score as (
            select p::double as p, sum(y)::double as pos, sum(1 - y)::double as neg
            from samples group by p
        ), ranked as (
            select *, greatest(least(p, 1 - $eps), $eps) as clipped,
                sum(neg) over (order by p rows unbounded preceding) - neg / 2 as beaten
            from by_score
        )
        select sum(if(p > 0.5, pos, neg)) / sum(pos + neg),
            -sum(pos * ln(clipped) + neg * ln(1 - clipped)) / sum(pos + neg),
            sum(pos * beaten) / sum(pos) / sum(neg)
        from ranked
    """
    duckdb.execute("set enable_progress_bar = false")
    (values,) = duckdb.execute(query, {"files": files, "eps": _EPSILON}).fetchall()
    return dict(zip(("accuracy", "log_loss", "auroc"), values, strict=True))


def polars_tall(files: list[str]) -> dict[str, Any]:
    import polars as pl

    p, y = pl.col("probs"), pl.col("target")
    clipped, positives = p.cast(pl.Float64).clip(_EPSILON, 1 - _EPSILON), y.sum().cast(pl.Float64)
    rank_sum = (p.rank().cast(pl.Float64) * y).sum()
    found = (
        pl.scan_parquet(files)
        .unique("index")
        .select(
            accuracy=((p > 0.5) == (y == 1)).mean(),
            log_loss=-pl.when(y == 1).then(clipped).otherwise(1 - clipped).log().mean(),
            auroc=(rank_sum - positives * (positives + 1) / 2)
            / (positives * (pl.len() - positives)),
        )
    )
    return found.collect().row(0, named=True)


if __name__ == "__main__":
    peers = {"pandas-wide": pandas_wide, "pandas-groups": pandas_groups, "pandas": pandas_tall}
    peers |= {"duckdb": lambda files: duckdb_tall(files, *sys.argv[3:]), "polars": polars_tall}
    answers = peers[sys.argv[1]](sorted(map(str, Path(sys.argv[2]).rglob("rank-*.parquet"))))
    print(json.dumps({name: float(value) for name, value in answers.items()}))
