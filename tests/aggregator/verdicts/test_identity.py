"""A scorer with no `version` is known by its source and by the plain values that it can see."""

import ast
import importlib
import linecache
import pickle
import sys

import cloudpickle
import pytest

from aggregator import Scorer
from tests.support.evaluations import log
from tests.support.jobs import only_result
from tests.support.processes import run
from writer.errors import InputError

HELPERS = """\
SUFFIX = "helper's value"
UNUSED = "helper's spare"
def tidy(text): return text.strip() + SUFFIX
"""
LATE = "def late(text): return text + 'imported late'"
JUDGES = """\
import argparse, collections, dataclasses, enum, functools, logging, os, re, threading
import numpy as np, pydantic
import helpers_of_judges
from aggregator import Scorer

PROMPT = "a prompt"
API_KEY = "sesame"
WORDS = {"one", "two", "three", "four", frozenset({"five", "six"})}
PATTERN = re.compile("a pattern")
TABLE = np.array([1234, 5])
REQUEST = {"model": "a model"}
CONFIG = {"judge": {"style": "a style"}, "rate": "a rate"}
ARGS = argparse.Namespace(rubric="a rubric", seed="a seed")
LOCK, LOG = threading.Lock(), logging.getLogger()
CALLS, COUNTS, calls = [], collections.Counter(), 0

class Grade(enum.Enum):
    GOOD = "a grade"

class Answer(pydantic.BaseModel):
    score: int = pydantic.Field(description="a description")

@dataclasses.dataclass(slots=True)
class Options:
    tone: str

Pair = collections.namedtuple("Pair", "left right")
OPTIONS, PAIR = Options("a tone"), Pair("a left", 0)

def logged(function):
    def wrapper(*arguments):
        return function(*arguments), "a wrapper"
    return wrapper

@logged
@functools.lru_cache
def parse(text):
    return text + "a helper" if text else parse("?")

class Base:
    def __call__(self, sample):
        self.calls += 1
        return self._ask(), self.strictness

class Judge(Base):
    def __init__(self, role):
        self.role, self.calls, self.pid = role, 0, os.getpid()
    def _ask(self):
        return self.role + "a method"
    @property
    def strictness(self):
        return "a property"

JUDGE = Judge("a role")

def judge(sample, extra="a default", *, memo={}):
    global calls
    from late_helpers import late
    with LOCK:  # a comment
        calls += 1
        COUNTS[len(sample)] += 1
        CALLS.append(sample)
        REQUEST.update(model=REQUEST["model"])
        memo["last"] = sample
    LOG.debug("%s", os.environ.get("HOME"))
    seen = (PROMPT, API_KEY, WORDS, PATTERN, TABLE, REQUEST, CONFIG["judge"], ARGS.rubric, extra)
    more = (Grade.GOOD, Answer, OPTIONS, PAIR, parse("x"), late(""), JUDGE.__call__(sample))
    return len([seen, more, helpers_of_judges.tidy(""), AFTER]) > 0

early = Scorer(judge, retries=2)
AFTER = "defined later"
"""
FILES = {"the_judges": JUDGES, "helpers_of_judges": HELPERS, "late_helpers": LATE}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes the modules with one edit, and imports them as a new process would."""

    def forget():
        for name in FILES:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        linecache.clearcache()

    def edited(old="", new=""):
        assert any(old in text for text in FILES.values())
        forget()
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        return importlib.import_module("the_judges")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield edited
    forget()


@pytest.mark.parametrize(
    "text",
    [
        *("a prompt", "sesame", "three", "five", "a pattern", "1234", "a model", "a style"),
        *("a rubric", "a grade", "a description", "a tone", "a left", "a wrapper", "a helper"),
        *("a method", "a property", "a role", "a default", "helper's value", "imported late"),
        *("defined later", "> 0"),
    ],
)
def test_an_edit_to_what_it_can_see_is_another_version(load, text):
    assert load().early.version != load(text, f"{text}1".replace("01", "1")).early.version


@pytest.mark.parametrize(
    "edit",
    [
        ("a rate", "another"),
        ("a seed", "another"),
        ("helper's spare", "another"),
        ("  # a comment", "\n\n"),
        ("retries=2", "retries=5"),
        ("os.getpid()", "-1"),
    ],
)
def test_other_edits_are_not(load, edit):
    assert load().early.version == load(*edit).early.version


def test_what_it_only_assigns_or_appends_to_does_not_count(load):
    module = load()
    functions = module.judge, module.JUDGE, module.JUDGE._ask
    before = [Scorer(one).version for one in functions]
    assert (module.judge({}), module.judge({}), module.calls) == (True, True, 2)
    assert [Scorer(one).version for one in functions] == before
    module.JUDGE.role = "another"
    assert {Scorer(one).version for one in functions}.isdisjoint(before)


def test_values_are_read_when_the_scorer_is_made(load):
    module = load()
    first = Scorer(module.judge)
    module.WORDS.add("seven")
    second = Scorer(module.judge)
    assert second.version != first.version == load().early.version


@pytest.mark.slow
def test_every_process_finds_the_same_version(load, tmp_path):
    version = load().early.version
    for seed in "12":
        code = "import the_judges; print(the_judges.early.version)"
        done = run([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}, cwd=tmp_path)
        assert done.stdout.strip() == version


def test_lambdas_on_one_line_are_told_apart():
    more, less, again = (lambda s: s > 1), (lambda s: s < 1), (lambda s: s > 1)
    assert Scorer(less).version != Scorer(more).version == Scorer(again).version


def test_code_that_was_edited_after_it_was_loaded_needs_a_version(load, tmp_path):
    module, file = load(), tmp_path / "the_judges.py"
    version = module.early.version
    file.write_text(f"# Only the lines have moved.\n{JUDGES}")
    linecache.clearcache()
    assert Scorer(module.parse).version == Scorer(load().parse).version != version
    file.write_text(JUDGES.replace("> 0", "< 0"))
    linecache.clearcache()
    with pytest.raises(ValueError, match="was edited after it was loaded"):
        Scorer(module.judge)


def test_a_pickle_has_the_version_of_the_code_that_it_will_run(load):
    scorer = Scorer(load().judge)
    data = cloudpickle.dumps(scorer)
    assert pickle.loads(data).version == scorer.version
    edited = load("helper's value", "another")
    assert pickle.loads(data).version == edited.early.version != scorer.version


def run_cell(text, name):
    """Runs code as IPython does: a statement at a time, with its text in `linecache`."""
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"__name__": "__main__"}
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), name, "exec"), scope)
    return scope["judge"]


def test_a_notebooks_function_has_a_version_that_travels(monkeypatch):
    monkeypatch.setattr(linecache, "cache", {})
    cell = "import math\ndef judge(sample):\n    return math.floor(sample) > {}\n"
    cells = [run_cell(cell.format(n), f"<cell {at}>") for at, n in enumerate((1, 2, 1))]
    first, edited, again = map(Scorer, cells)
    assert edited.version != first.version == again.version
    data = cloudpickle.dumps(first)
    linecache.clearcache()
    assert pickle.loads(data).version == first.version


MODEL = "class V(pydantic.BaseModel):\n    "
FIELD = "ok: bool = pydantic.Field(description=RUBRIC)"
SCHEMA = "\ndef judge(s): return 'lenient' in str(V.model_json_schema())"
DEFAULT = "\ndef judge(s): return V().rubric == 'lenient'"
RUBRICS = {
    "description": MODEL + FIELD + SCHEMA,
    "default": MODEL + "rubric: str = RUBRIC" + DEFAULT,
    "docstring": MODEL + "__doc__ = RUBRIC" + SCHEMA,
    "literal": MODEL + "grade: typing.Literal[RUBRIC]" + SCHEMA,
    "nested": f"{MODEL}{FIELD}\n{MODEL}parts: list[V] | None{SCHEMA}",
    "local": f"def judge(s):\n  {MODEL}{FIELD}\n  return 'lenient' in str(V.model_json_schema())",
    "dataclass": "@dataclasses.dataclass(slots=True)\nclass V:\n    rubric: str = RUBRIC" + DEFAULT,
    "defaultdict": "POINTS = collections.defaultdict(lambda: RUBRIC == 'lenient')\n"
    "def judge(s): return POINTS[s['x']]",
}


@pytest.mark.parametrize("code", RUBRICS.values(), ids=RUBRICS)
def test_a_rubric_in_a_class_or_a_factory_scores_again(root, monkeypatch, code):
    monkeypatch.setattr(linecache, "cache", {})
    log(root, {"x": [0]}, 1, world_size=1)
    cell = "import collections, dataclasses, typing, pydantic\nRUBRIC = {!r}\n{}\n"
    rubrics = enumerate(("strict", "lenient", "strict"))
    scorers = [Scorer(run_cell(cell.format(one, code), f"<cell {at}>")) for at, one in rubrics]
    assert [only_result(root, one).metrics["mean:judge"] for one in scorers] == [0, 1, 0]
    assert scorers[0].version == scorers[2].version


@pytest.mark.parametrize(
    "touch",
    [
        lambda request: lambda sample: request.setdefault("temperature", 0),
        lambda request: lambda sample: request.update(input=sample["x"]),
        lambda request: lambda sample: request["messages"].append(sample["x"]),
    ],
    ids=["setdefault", "update", "append"],
)
def test_an_edit_to_settings_that_it_changes_too_scores_again(root, touch):
    log(root, {"x": [0, 1]}, 2, world_size=1)
    messages, found = [1, None], []
    prepare = touch(request := {"messages": messages})

    def judge(sample):
        prepare(sample)
        messages[1] = sample["x"]
        return messages[1] >= request["messages"][0]

    for messages[0] in (1, 0):
        found.append(only_result(root, Scorer(judge)).metrics["mean:judge"])
    assert found == [0.5, 1]


def test_a_refusal_names_the_users_variable():
    prompt = pytest.importorskip("jinja2").Template("Is {{ pred }} right?")

    def judge(sample):
        return len(prompt.render(sample))

    with pytest.raises(InputError, match=r"judge uses `prompt\.render`, where the source"):
        Scorer(judge)


def with_a_network():
    network = pytest.importorskip("torch").nn.Linear(1, 1)
    return lambda sample: network(sample["x"])


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: eval("lambda sample: 1"), "source of <lambda> cannot be found"),
        (lambda: lambda sample: globals()[sample["check"]](sample), "calls globals"),
        (with_a_network, "a Linear, whose weights are not read"),
    ],
    ids=["no source", "globals", "weights"],
)
def test_what_cannot_be_read_needs_a_version(make, why):
    with pytest.raises(ValueError, match=f'{why}.*Pass version="1"'):
        Scorer(make())
    assert Scorer(make(), version="1").version == "1"
