"""The folders stay small enough to show the architecture, and the code says what it is for."""

import ast

import pytest

from tests.support.processes import REPOSITORY


@pytest.mark.parametrize("folder", ["writer", "aggregator", "tests"])
def test_no_more_than_ten_loose_modules(folder):
    modules = sorted(file.name for file in (REPOSITORY / folder).glob("*.py"))
    assert 0 < len(modules) <= 10, modules


@pytest.mark.parametrize("package", ["writer", "aggregator"])
def test_every_module_and_public_class_has_a_docstring(package):
    files, lacking = sorted((REPOSITORY / package).rglob("*.py")), []
    assert files
    for file in files:
        module = ast.parse(file.read_bytes())
        where = file.relative_to(REPOSITORY)
        if not ast.get_docstring(module):
            lacking.append(str(where))
        for node in ast.walk(module):
            public = isinstance(node, ast.ClassDef) and not node.name.startswith("_")
            if public and not ast.get_docstring(node):
                lacking.append(f"{where}: {node.name}")
    assert not lacking, "No docstring:\n" + "\n".join(lacking)
