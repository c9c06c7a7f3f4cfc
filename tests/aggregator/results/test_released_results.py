"""tests/stored/v1-tasks was written and scored by the first release. Never write it again."""

import json
import math
import shutil

import msgspec
import pytest

from aggregator import aggregate
from aggregator.metrics.definition import Context, Option
from aggregator.metrics.metric import Metric
from aggregator.planning.plan import Planned
from aggregator.shards.shard_file import ShardFile
from tests.support.processes import REPOSITORY
from writer.format.recipes import Recipe, migrate_signature, signature_of
from writer.format.tasks import TASKS


@pytest.fixture
def stored(root):
    shutil.copytree(REPOSITORY / "tests/stored/v1-tasks", root)
    records = [json.loads(file.read_text()) for file in root.rglob("metrics.json")]
    tasks = {task for record in records for task in record["tasks"].values()}
    assert (len(tasks), tasks <= set(TASKS)) == (10, True)  # all that the first release had
    return {record["name"]: record for record in records}


@pytest.mark.parametrize("with_config", [True, False])
def test_they_open_with_the_same_bits_and_are_not_scored_again(
    root, stored, monkeypatch, with_config
):
    monkeypatch.setattr(ShardFile, "read", None)
    results = aggregate(root, config=root / "config.toml" if with_config else None)
    fields = ("state", "metrics", "tables", "notes", "signatures", "samples", "duplicates")
    assert {one.name: [getattr(one, field) for field in fields] for one in results} == {
        name: [record[field] for field in fields] for name, record in stored.items()
    }


def test_scored_afresh_they_have_the_same_values_and_recipes(root, stored):
    for file in root.rglob("metrics.json"):
        file.unlink()
    for result in aggregate(root, config=root / "config.toml"):
        before, recipes = stored[result.name], result.recipes
        if result.name == "text":  # these two normalised by default
            old = {name: f"{name}(normalize=true)" for name in ("exact_match", "token_f1")}
            (result,) = aggregate(root / "text", old, config=root / "config.toml")
        # The last bits may differ on another CPU type or NumPy version.
        assert result.metrics == pytest.approx(before["metrics"], abs=1e-10)
        for key, signature in before["signatures"].items():
            assert signature_of(migrate_signature(signature)) == signature
            assert migrate_signature(signature).serves_for(recipes[key])


def test_a_changed_default_applies_when_a_value_is_computed_again(root, stored):
    (before,), (again,) = aggregate(root / "text"), aggregate(root / "text", recompute=True)
    old, new = (one.recipes["exact_match"] for one in (before, again))
    assert (old.options["normalize"], new.options["normalize"]) == (True, False)
    assert not old.same_method_as(new)


def test_a_changed_option_is_still_noticed(root, stored):
    config = root / "config.toml"
    config.write_text(config.read_text().replace("threshold = 0.3", "threshold = 0.9"))
    (result,) = aggregate(root / "multilabel", config=config)
    assert result.metrics["f1_micro"] != stored["multilabel"]["metrics"]["f1_micro"]


@pytest.mark.parametrize("default", [math.inf, "2014", "007", "a b", (1, 2), None, True, 1e-7])
def test_any_option_survives_being_stored(default):
    metric = Metric("mine", None, None, options={"cap": Option(str, default)})
    recipe = Planned("mine", metric, Context(None, "", {}, options={"cap": default}), []).recipe()
    stored = msgspec.json.decode(msgspec.json.encode(recipe), type=Recipe)
    assert stored.same_method_as(recipe)
    assert migrate_signature(f"task=None cap={default} | numpy=2").same_method_as(recipe)


def test_a_new_option_is_noticed_only_away_from_its_default():
    metric = Metric("mine", None, None, options={"new": Option(int, 1)})
    before, default, other = (
        migrate_signature("task=None | numpy=2"),
        *(
            Planned("", metric, Context(None, "", {}, options={"new": n}), []).recipe()
            for n in (1, 2)
        ),
    )
    assert before.same_method_as(default)
    assert default.same_method_as(before)
    assert not before.same_method_as(other)
    assert not default.same_method_as(other)
