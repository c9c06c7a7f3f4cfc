"""Errors and docs install libraries by their own names, since the project is on no index."""

import re
import shlex

import pytest

from tests.support.processes import REPOSITORY
from writer.extras import EXTRAS, install_command

try:
    import tomllib
except ImportError:
    import tomli as tomllib


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_command_installs_what_the_extra_would(extra):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    expected = ["pip", "install", *project["optional-dependencies"][extra]]
    assert shlex.split(install_command(extra)) == expected


def test_nothing_installs_the_project_by_its_name():
    patterns = ("*.md", "docs/*.md", "writer/**/*.py", "aggregator/**/*.py", "examples/**/*.py")
    files = [file for pattern in patterns for file in REPOSITORY.glob(pattern)]
    by_name = re.compile(r"pip install ['\"]?gatherless(?!\S* @ git)")
    assert len(files) > 100
    assert [file.name for file in files if by_name.search(file.read_text())] == []
