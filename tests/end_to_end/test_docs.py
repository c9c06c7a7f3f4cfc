"""Runs every code block in the docs, unless a comment above it says why not, or what does."""

import ast
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist

from aggregator import aggregate
from aggregator.planning.config import load_config
from tests.end_to_end import doc_commands, doc_scenes
from tests.support import evaluations
from tests.support.docs import BLOCKS, PAGES, check_blocks_were_run
from tests.support.processes import PROGRAMS, run, started
from writer import Writer
from writer.identity import attempt_id
from writer.sidecar import process as sidecar


def each(language):
    cases = [
        pytest.param(b, id=f"{b.page.stem}: {b.heading}", marks=[pytest.mark.slow] * is_slow(b))
        for b in BLOCKS
        if b.language == language and not b.excuse
    ]
    return pytest.mark.parametrize("block", cases)


def is_slow(block):
    return "aggregate=" in block.code or block.page.name == "transformers.md"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(attempt_id, "_job_token", None)
    yield
    sidecar._finish_all()
    if dist.is_initialized():
        dist.destroy_process_group()


def called_by_tests(file):
    return {
        ast.unparse(node.func).split(".")[-1]
        for test in ast.parse(file.read_text()).body
        if isinstance(test, ast.FunctionDef) and test.name.startswith("test_")
        for node in ast.walk(test)
        if isinstance(node, ast.Call)
    }


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


def test_every_block_is_accounted_for_and_every_link_leads_somewhere():
    assert {block.language for block in BLOCKS} == {"python", "sh", "toml"}
    for file in {block.run_by for block in BLOCKS} - {None}:
        assert file.match("test_*.py")
        assert check_blocks_were_run.__name__ in called_by_tests(file), file
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (file := page.parent / target if target else page).exists(), (page.name, target)
            assert not anchor or anchor in anchors_of(file), (page.name, target, anchor)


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
    given, earlier = set(names), list(Path().rglob("metrics.json"))
    exec(block.code, names)
    checks = [doc_scenes.CHECKS[name] for name in doc_scenes.CHECKS.keys() & names.keys() - given]
    for check in checks:
        check(names)
    if "writer" in names:
        names["writer"].close()
    results = aggregate("evals")
    assert checks or len(results) > len(earlier), "It logs nothing, so it needs one of CHECKS."
    for result in results:
        assert (result.state, result.samples) == ("complete", 400 if earlier else 2), result
        assert any(value is not None for value in result.metrics.values()), result


@pytest.mark.slow
@each("sh")
def test_shell(block):
    doc_commands.prepare(block.code)
    (definition,) = [one.code for one in BLOCKS if "def worst_loss" in one.code]
    Path("my_metrics.py").write_text(definition)
    options = {"env": {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}, "stderr": subprocess.STDOUT}
    if not block.code.startswith("aggregator watch"):
        doc_commands.check(block.code, run(["sh", "-ec", block.code], **options).stdout)
        return
    command = ["sh", "-c", f"exec {block.code.replace('--port 8000', '--port 0')}"]
    with started(command, **options) as daemon:
        greeting, first = daemon.stdout.readline(), daemon.stdout.readline()
        assert "step 3: complete" in first
        doc_commands.check(block.code, greeting + first)


@each("toml")
def test_toml(block):
    Path("instances_val2017.json").touch()
    Path("config.toml").write_text(block.code)
    assert load_config("config.toml").section("street").setup.options == {"ignore": 255}
