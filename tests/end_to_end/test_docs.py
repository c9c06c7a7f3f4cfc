"""Runs every code block in the docs, unless a comment above it says why not, or what does."""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as dist

from aggregator import aggregate
from aggregator.planning.config import load_config
from tests.end_to_end import doc_scenes
from tests.support import evaluations
from tests.support.processes import PROGRAMS, REPOSITORY, run, started
from writer import Writer, sidecar
from writer.launch import attempt_id

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


class Block(NamedTuple):
    page: Path
    heading: str
    excuse: str | None
    language: str
    code: str


def blocks_of(page):
    heading = ""
    pattern = r"^#+ ([^\n]+)|(?:^<!-- ((?:not run|run by)[^\n]+) -->\n)?^```(\w+)\n(.*?)^```"
    for match in re.finditer(pattern, page.read_text(), re.MULTILINE | re.DOTALL):
        heading = match[1] or heading
        if match[3] and match[3] != "text":
            yield Block(page, heading, *match.groups()[1:])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def each(language):
    chosen = [block for block in BLOCKS if block.language == language and not block.excuse]
    return pytest.mark.parametrize(
        "block", chosen, ids=[f"{b.page.stem}: {b.heading}" for b in chosen]
    )


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(attempt_id, "_job_token", None)
    yield
    sidecar._finish_all()
    if dist.is_initialized():
        dist.destroy_process_group()


def test_every_block_is_accounted_for_and_every_link_leads_somewhere():
    assert {block.language for block in BLOCKS} == {"python", "sh", "toml"}
    for block in BLOCKS:
        if block.excuse and block.excuse.startswith("run by"):
            assert block.page.name in (REPOSITORY / block.excuse.split()[-1]).read_text()
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@each("python")
def test_python(block):
    scene = doc_scenes.SCENES.get(block.heading) or doc_scenes.SCENES.get(block.page.name, dict)
    names = {**doc_scenes.usual(), **scene(), "dist": dist}
    if block.code.startswith(("writer.log(", "from writer import token_nll")):
        names["writer"] = Writer("evals", size=2)
    if "aggregator.aggregate(" in block.code or block.code.startswith("stop ="):
        (names["writer"],) = evaluations.log(
            "evals", evaluations.classification(), 400, world_size=1
        )
        aggregate("evals")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    exec(block.code, names)
    if "writer" in names:
        names["writer"].close()
    for result in aggregate("evals"):
        assert any(value is not None for value in result.metrics.values()), result
    for name in {"worst_loss", "mean_margin"} & names.keys():
        evaluations.log("mine", {**evaluations.classification(), "loss": [1.0] * 400}, 400)
        assert aggregate("mine", [names[name]])[0].metrics[name] > 0


@pytest.mark.slow
@each("sh")
def test_shell(block):
    columns = {**evaluations.classification(), "loss": [1.0] * 400}
    columns["pred"] = columns["logits"].argmax(axis=1)
    evaluations.log("evals/one-gpu", columns, 400, step=3)
    if "compare" in block.code:
        shutil.copytree("evals/one-gpu", "evals/four-gpus")
    aggregate("evals")
    (definition,) = [one.code for one in BLOCKS if "def worst_loss" in one.code]
    Path("my_metrics.py").write_text(definition)
    environment = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    if not block.code.startswith("aggregator watch"):
        done = run(["sh", "-ec", block.code], env=environment)
        assert done.stdout or done.stderr
        return
    with started(
        ["sh", "-c", f"exec {block.code.replace('--port 8000', '--port 0')}"], environment
    ) as daemon:
        assert "step 3: complete" in daemon.stdout.readline()


@each("toml")
def test_toml(block):
    Path("instances_val2017.json").touch()
    Path("config.toml").write_text(block.code)
    assert load_config("config.toml").section("street").setup.options == {"ignore": 255}
