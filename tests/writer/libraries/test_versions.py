import re
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch.utils.data import DataLoader

from tests.support.processes import REPOSITORY
from writer import Writer, indexed
from writer.libraries import versions
from writer.libraries.versions import SUPPORTED, is_outside_range, warn_of_versions

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@pytest.mark.parametrize(
    ("version", "is_outside"),
    [
        ("2.3.1+cu121", True),
        ("1.13.1", True),
        ("3.0.0.dev20270101", True),
        ("2.4.0a0+07cecf4168.nv24.05", False),
        ("2.6.0a0+df5bbc0.nv24.12", False),
        ("2.10.0+rocm7.0.2.lw.git7e1940d4", False),
        ("2.13", False),
        ("unknown", False),
        (None, False),
    ],
)
def test_vendors_versions(monkeypatch, version, is_outside):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    assert is_outside_range("torch") == is_outside


def test_an_old_torch_is_warned_of_once_and_still_works(root, monkeypatch, unwarned):
    monkeypatch.setattr(torch, "__version__", "2.3.1")
    with pytest.warns(UserWarning, match=r"torch>=2.4,<3, but this is 2.3.1") as caught:  # noqa: PT031
        for step in range(2):
            with Writer(root, size=2, step=step) as writer:
                for index, x in indexed(DataLoader([1.0, 2.0])):
                    writer.log(index, x=x)
    assert [one.filename for one in caught] == [__file__]
    assert len(list(root.rglob("*.marker.json"))) == 2


def test_a_library_that_is_only_loaded_is_not_warned_of(root, monkeypatch, unwarned):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="4.20.0"))
    monkeypatch.delitem(sys.modules, "accelerate", raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Writer(root, size=0).close()
        warn_of_versions("accelerate")
    assert "accelerate" not in sys.modules
    assert not versions._warned


def test_the_extras_agree():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    found = map(Requirement, extras["torch"] + extras["lightning"] + extras["transformers"])
    wanted = {name: SpecifierSet(str(one)) for name, one in SUPPORTED.items()}
    assert wanted.pop("pytorch_lightning") == wanted["lightning"]
    assert {one.name: one.specifier for one in found} == wanted


def test_the_docs_and_the_oldest_pins_agree():
    lines = (REPOSITORY / "tests/oldest.txt").read_text().splitlines()
    pins = dict(line.replace("-", "_").split("==") for line in lines if "==" in line)
    assert {name: Version(pin).release[:2] for name, pin in pins.items()} == {
        name: one.oldest for name, one in SUPPORTED.items()
    }
    page = (REPOSITORY / "docs/tested.md").read_text()
    rows = re.findall(r"^\| `(\w+)`[^|]*\| `(>=[^`]+)` \| (\S+) \|", page, re.MULTILINE)
    names = [name for name in SUPPORTED if name != "pytorch_lightning"]
    assert rows == [(name, str(SUPPORTED[name]), pins[name]) for name in names]
