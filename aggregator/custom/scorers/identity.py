"""Digests what decides a function's answers: its source, and the plain values that it can see.

The user's own functions, classes and modules are followed. Of a library's only the name counts, and
of its objects only the class, since a client or a lock is not the same in the next process.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import linecache
import os
import re
import sys
import sysconfig
import textwrap
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, MappingView, Set
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias, get_args, get_origin

import numpy as np

from writer.format.records import crc32

_PYTHONS_FOLDER = os.path.join(sysconfig.get_path("stdlib"), "")
_ATOMS = type(None), str, bytes, bytearray, Number, range, slice, np.generic
_MODULES_OF_VALUES = ("datetime", "operator", "uuid")
_RECORDS = ("SimpleNamespace", "Namespace", "Template", "BaseModel", "Field", "FieldInfo")
# Where a class keeps its fields, with the defaults and descriptions that its body gave them.
_FIELDS = ("__annotations__", "__dataclass_fields__", "__pydantic_fields__")
_MISSING = object()
_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Step: TypeAlias = ast.Attribute | ast.Subscript
_MARKED_LINE = 1 << 24


class Unidentifiable(Exception):
    """Something that decides the answers cannot be read. The message says what."""


class Identity(NamedTuple):
    """A digest, and the files of the modules that another process would import to get the code.

    It is not `is_whole` if the code uses a variable that has no value yet.
    """

    digest: str
    files: dict[str, str | None]
    is_whole: bool


def identity_of(function: Any) -> Identity:
    """Raises `Unidentifiable`."""
    inner = function
    try:
        while isinstance(inner := inspect.unwrap(inner), functools.partial):
            inner = inner.func
        home = (getattr(inner, "__module__", None) or "").partition(".")[0]
        text = (reader := _Reader(home)).read(_as_called(function))
    except Unidentifiable:
        raise
    except Exception as error:
        raise Unidentifiable(f"reading what it can see raised {type(error).__name__}") from error
    files = {file: checksum_of_file(file) for file in reader.files}
    return Identity(_digest(text)[:12], files, reader.is_whole)


def checksum_of_file(file: str) -> str | None:
    with suppress(OSError), open(file, "rb") as stream:
        return crc32(stream.read())
    return None


class _Reader:
    """Turns values into texts that are equal in every process.

    `home` is the scorer's package, which is the user's own even if it is installed.
    """

    def __init__(self, home: str) -> None:
        self.files, self.is_whole, self._home = set[str](), True, home
        self._seen: dict[tuple[int, ...], tuple[object, str]] = {}

    def read(self, value: Any) -> str:
        if isinstance(value, _ATOMS) and not isinstance(value, Enum):
            return ascii(value.item() if isinstance(value, np.generic) else value)
        # Each look at a method makes a new object.
        is_method = isinstance(value, MethodType)
        key = (id(value.__func__), id(value.__self__)) if is_method else (id(value),)
        if key not in self._seen:
            self._seen[key] = value, "itself"
            self._seen[key] = value, _digest(ascii([*self._parts(value)]))
        return self._seen[key][1]

    def _parts(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, FunctionType):
            yield from self._function(value, (), {})
        elif isinstance(value, MethodType):
            yield from self._bound(value.__func__, (value.__self__,), {})
        elif isinstance(value, functools.partial):
            yield from self._bound(value.func, value.args, value.keywords)
        elif origin := get_origin(value):  # such as `list[Verdict]` or `Literal["yes"]`
            yield from map(self.read, (origin, *get_args(value)))
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, ModuleType):
            is_own = self._is_own(value.__name__)
            yield from self._members(vars(value)) if is_own else [value.__name__]
        elif isinstance(value, property | functools.cached_property):
            yield self.read(value.fget if isinstance(value, property) else value.func)
        elif (inner := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            yield self.read(getattr(value, "__wrapped__", inner))
        elif inspect.isroutine(value) or isinstance(value, np.ufunc):
            yield from (getattr(value, "__name__", ""), self.read(getattr(value, "__self__", 0)))
        else:
            if self._is_own(kind.__module__) and (call := _as_called(value)) is not value:
                yield self.read(call)
            yield self.read(kind)
            yield from self._content(value)

    def _content(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, Enum):
            yield from (value.name, self.read(value.value))
            return
        if isinstance(value, PurePath) or kind.__module__ in _MODULES_OF_VALUES:
            yield str(value)
        elif isinstance(value, re.Pattern):
            yield ascii((value.pattern, value.flags))
        elif isinstance(value, Mapping) and value is not os.environ:
            yield from (self.read(one) for pair in [*value.items()] for one in pair)
            if isinstance(value, defaultdict):
                yield self.read(value.default_factory)
        elif isinstance(value, Set):
            yield from sorted(map(self.read, [*value]))
        elif isinstance(value, list | tuple | deque | MappingView):
            yield from map(self.read, [*value])  # type: ignore[misc]
        elif _is_network(value):
            raise Unidentifiable(f"it can see a {kind.__name__}, whose weights are not read")
        elif hasattr(kind, "__array__"):
            yield from self._array(value)
        is_record = any(one.__name__ in _RECORDS for one in kind.__mro__)
        if is_record or dataclasses.is_dataclass(kind) or self._is_own(kind.__module__):
            yield from self._members(_attributes(value))

    def _array(self, value: Any) -> Iterator[str]:
        try:
            array = np.asarray(value)
        except (TypeError, RuntimeError):  # such as a tensor on a GPU
            array = np.asarray(value.tolist())
        yield f"{array.shape} {array.dtype}"
        yield self.read(array.tolist()) if array.dtype.hasobject else _digest(array.tobytes())
        for axis in getattr(value, "axes", ()):  # pandas' labels
            yield self.read(list(axis))

    def _members(self, members: Mapping[str, Any]) -> Iterator[str]:
        for name in sorted(name for name in members if not name.startswith("__")):
            yield from (name, self.read(members[name]))

    def _class(self, kind: type) -> Iterator[str]:
        if not self._is_own(kind.__module__):
            yield kind.__name__
            return
        with suppress(OSError, TypeError, SyntaxError):  # a notebook keeps only its methods' source
            yield _text_of(ast.parse(textwrap.dedent(inspect.getsource(kind))))
        yield from map(self.read, kind.__bases__)
        if kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}("):  # not generated
            yield inspect.cleandoc(kind.__doc__)
        for name, member in sorted(vars(kind).items()):
            is_method = isinstance(member, FunctionType) and not _is_generated(member)
            if is_method or name in _FIELDS or not re.fullmatch("__.*|_.*_", name):
                yield from (name, self.read(member))

    def _bound(
        self, function: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Iterator[str]:
        function = _as_called(function)
        if isinstance(function, MethodType):
            function, arguments = function.__func__, (function.__self__, *arguments)
        if isinstance(function, FunctionType):
            return self._function(function, arguments, keywords)
        return map(self.read, (function, arguments, keywords))

    def _function(
        self, function: FunctionType, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Iterator[str]:
        code, module = function.__code__, function.__globals__.get("__name__") or ""
        cells = dict(
            zip(code.co_freevars, map(_content_of, function.__closure__ or ()), strict=True)
        )
        if not self._is_own(module):
            # A library's decorator or factory holds the user's function or prompt.
            yield function.__qualname__
            held = [*cells.values(), getattr(function, "__wrapped__", None)]
            yield from map(self.read, (held, arguments, keywords))
            return
        if not (source := _source_of(function)):
            raise Unidentifiable(
                f"the source of {code.co_name} cannot be found, or was edited after it was loaded"
            )
        if module != "__main__" and "<" not in function.__qualname__:
            self.files.add(code.co_filename)
        body = source.body if isinstance(source.body, list) else [source.body]
        parameters = [one.arg for one in ast.walk(source.args) if isinstance(one, ast.arg)]
        yield _text_of([parameters, body])  # without its name, its comments and its layout
        nodes = [one for statement in body for one in ast.walk(statement)]
        global_names = _global_names(code)
        bound = _bind(function, arguments, keywords)
        if "globals" in global_names and "globals" not in function.__globals__:
            raise Unidentifiable(f"{code.co_name} calls globals(), and so can see anything")
        names = (name for name in global_names if not _is_builtin(name, function))
        visible = {name: function.__globals__.get(name, _MISSING) for name in names}
        visible |= cells | bound | self._imported(function, nodes)
        for name, steps, whole in _uses_in(nodes):
            try:
                if name in visible:
                    yield self._follow(visible[name], steps)
            except Unidentifiable as why:
                use = ast.unparse(whole)
                raise Unidentifiable(f"{code.co_name} uses `{use}`, where {why}") from None
        # These reach a parameter without naming it.
        if not global_names.isdisjoint(("super", "locals", "vars")):
            yield self.read(bound)

    def _follow(self, value: Any, steps: list[_Step]) -> str:
        """Digests only the part that is used, so `args.prompt` does not bring in `args.seed`."""
        while steps and (found := self._step(value, steps[0])) is not _MISSING:
            value, steps = found, steps[1:]
        if type(value) in (list, deque) and [getattr(s, "attr", "") for s in steps] == ["append"]:
            return ""  # this reads nothing
        self.is_whole &= value is not _MISSING
        return self.read(value)

    def _step(self, owner: Any, step: _Step) -> Any:
        """Finds an item or an attribute, and runs no property. Gives `_MISSING` if it cannot."""
        name = step.attr if isinstance(step, ast.Attribute) else getattr(step.slice, "value", None)
        if not isinstance(name, str):  # the source does not spell the key out
            return _MISSING
        is_mapping = isinstance(owner, Mapping) and owner is not os.environ
        if isinstance(step, ast.Subscript) or (is_mapping and not hasattr(type(owner), name)):
            return owner[name] if is_mapping and name in owner else _MISSING
        if isinstance(owner, ModuleType):
            if not self._is_own(owner.__name__):
                return _MISSING
            self.files.add(getattr(owner, "__file__", None) or "")
            return vars(owner).get(name, _MISSING)
        is_class = isinstance(owner, type)
        if is_class and not self._is_own(owner.__module__):
            return _MISSING
        kind = owner if is_class else type(owner)
        member = inspect.getattr_static(kind, name, _MISSING)
        if not hasattr(type(member), "__get__"):
            return inspect.getattr_static(owner, name, _MISSING)
        if isinstance(member, MemberDescriptorType):
            return getattr(owner, name, _MISSING)
        if not self._is_own(kind.__module__) or _is_network(owner):
            return _MISSING
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            return MethodType(getter, owner) if getter else _MISSING
        return getattr(owner, name) if inspect.isroutine(member) else _MISSING

    def _imported(self, function: FunctionType, nodes: list[ast.AST]) -> dict[str, Any]:
        """Runs the imports of the user's own modules that are in a function's body."""
        found: dict[str, Any] = {"__package__": function.__globals__.get("__package__")}
        for node in (one for one in nodes if isinstance(one, ast.Import | ast.ImportFrom)):
            is_plain = isinstance(node, ast.Import)
            for alias in node.names:
                module = alias.name if is_plain else getattr(node, "module", None) or ""
                if getattr(node, "level", 0) or self._is_own(module.partition(".")[0]):
                    with suppress(ImportError):
                        exec(ast.unparse(ast.Import([alias]) if is_plain else node), found)
        return found

    def _is_own(self, module: str) -> bool:
        if (package := module.partition(".")[0]) in ("aggregator", "writer"):
            return False
        if loaded := sys.modules.get(package):
            file = getattr(loaded, "__file__", None)
        else:
            spec = importlib.util.find_spec(package) if package.isidentifier() else None
            file = spec and spec.has_location and spec.origin
        if package in sys.stdlib_module_names and (not file or file.startswith(_PYTHONS_FOLDER)):
            return False
        places = [file] if file else getattr(loaded, "__path__", ())
        is_installed = any(re.search(r"\b(site|dist)-packages\b", one) for one in places)
        return package in (self._home, "__main__") or not is_installed


def _as_called(function: Any) -> Any:
    """Gives the method that a callable object runs, so that only what it uses is read."""
    call = inspect.getattr_static(type(function), "__call__", None)
    return MethodType(call, function) if isinstance(call, FunctionType) else function


def _bind(
    function: FunctionType, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Gives the parameters that have a value before any call."""
    signature = inspect.signature(function, follow_wrapped=False)
    bound = signature.bind_partial(*arguments, **keywords)
    bound.apply_defaults()
    return dict(bound.arguments)


def _is_builtin(name: str, function: FunctionType) -> bool:
    is_special = name.startswith("__") and name.endswith("__")  # `__name__` and `__file__` vary
    return is_special or (name not in function.__globals__ and hasattr(builtins, name))


def _is_generated(method: FunctionType) -> bool:
    """Tells whether it is a special method such as a dataclass writes."""
    inner = inspect.unwrap(method)
    is_special = method.__name__.startswith("__") and isinstance(inner, FunctionType)
    return is_special and inner.__code__.co_filename.startswith("<") and not _source_of(inner)


def _is_network(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module))


def _attributes(value: Any) -> dict[str, Any]:
    members = (pair for kind in type(value).__mro__ for pair in vars(kind).items())
    slots = [name for name, one in members if isinstance(one, MemberDescriptorType)]
    return {
        **{name: getattr(value, name, None) for name in slots},
        **getattr(value, "__dict__", {}),
    }


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def _source_of(function: FunctionType) -> _Function | None:
    """Returns None if there is no source, or if the file no longer has the code that was loaded."""
    code = function.__code__
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        with suppress(SyntaxError, LookupError):
            return _find(code, text)
        linecache.checkcache(code.co_filename)  # its module may have been reloaded
    return None


def _text_of(node: Any) -> str:
    """Writes out a syntax tree. Empty fields are left out, since each Python adds some."""
    if isinstance(node, list):
        return f"[{','.join(map(_text_of, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{k}={_text_of(v)}" for k, v in ast.iter_fields(node) if v not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


@lru_cache(maxsize=1024)
def _find(code: CodeType, text: str) -> _Function:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when it was loaded
        tree = ast.parse(text)
        candidates = [
            (node, statement)
            for statement in tree.body
            for node in ast.walk(statement)
            if isinstance(node, _Function) and getattr(node, "name", "<lambda>") == code.co_name
        ]
        candidates.sort(key=lambda one: abs(one[0].lineno - code.co_firstlineno))
        for node, statement in candidates:
            # A notebook compiles each statement alone, which gives other instructions.
            if any(_gives(code, node, one) for one in (tree, ast.Module([statement], []))):
                return node
    raise LookupError(code.co_name)


def _gives(code: CodeType, node: _Function, module: ast.Module) -> bool:
    """Tells whether compiling the node gives the code that was loaded."""
    place = node.lineno, node.end_lineno
    if isinstance(node, ast.Lambda):  # one line may have several
        line = node.lineno = _MARKED_LINE
        node.end_lineno = line + 1
    else:
        line = min([node.lineno, *(one.lineno for one in node.decorator_list)])
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    node.lineno, node.end_lineno = place
    found = (one for one in _within(compiled) if one.co_firstlineno == line)
    return _without_lines(code) in map(_without_lines, found)


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _within(inner)


def _without_lines(code: CodeType) -> tuple[Any, ...]:
    constants = [_without_lines(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _uses_in(nodes: list[ast.AST]) -> Iterator[tuple[str, list[_Step], ast.AST]]:
    """Finds each read such as `config.judge["prompt"]`: its variable, its steps, and the whole."""
    owners = {one.value for one in nodes if isinstance(one, _Step)}
    for whole in nodes:
        if whole not in owners and isinstance(getattr(whole, "ctx", None), ast.Load):
            node, steps = whole, list[_Step]()
            while isinstance(node, _Step):
                steps.insert(0, node)
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id, steps, whole


def _global_names(code: CodeType) -> set[str]:
    return {
        one.argval
        for inner in _within(code)
        for one in dis.get_instructions(inner)
        if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")  # the latter in a class's body
    }
