"""Copies a DataLoader with other batches or attributes, and keeps one copy for all its epochs."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from writer.libraries.private import Need
from writer.libraries.versions import warn_of_versions
from writer.loader.timing import time_iterators

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_KEPT = "_gatherless_copies"
_ACCELERATES, _FABRICS = "base_dataloader", "_dataloader"  # their loaders wrap one, by these names
_NOT_SETTINGS = {_KEPT, "_iterator", "next_iter_state", "_initial_iter_for_state_dict"}
_OWN_IDS = "log the samples' own ids"
_WORKERS = Need("torch", "Indexing a loader with persistent workers", _OWN_IDS)
_PREPARED = Need("accelerate", "Indexing a prepared loader", _OWN_IDS)
_STATE = Need("torchdata", "Indexing a StatefulDataLoader", _OWN_IDS)


def innermost(loader: Any) -> Any:
    """The loader that does the fetching."""
    name = _inner_name(loader)
    return innermost(vars(loader)[name]) if name else loader


def _inner_name(loader: Any) -> str | None:
    name = _FABRICS if type(loader).__name__ == "_FabricDataLoader" else _ACCELERATES
    return name if name in getattr(loader, "__dict__", ()) else None


def batcher_of(loader: Any) -> Any:
    """What gives the loader its keys. With `batch_size=None`, that is its sampler."""
    return getattr(innermost(loader), _role(loader))


def _role(loader: Any) -> str:
    return "sampler" if innermost(loader).batch_sampler is None else "batch_sampler"


def with_changes(loader: Any, batches: Any = None, **attributes: Any) -> DataLoader[Any]:
    """A copy of `loader` that loads `batches`, has these attributes, and starts its own workers."""
    _require_copyable(loader)
    if batches is not None:
        attributes[_role(loader)] = batches
    # A subclass's constructor may take anything, so copy the attributes and do not call it.
    # Lightning would rebuild the loader from the arguments that it saved, without the index.
    copy: DataLoader[Any] = object.__new__(type(loader))
    state = vars(copy)
    state.update({k: v for k, v in vars(loader).items() if not k.startswith(("__pl_saved", _KEPT))})
    state.update(attributes, _iterator=None)
    if inner := _inner_name(loader):
        state[inner] = with_changes(state[inner], **attributes)
        return copy
    if "_initial_iter_for_state_dict" in state:  # it says that `_iterator` is ready to use
        state["_initial_iter_for_state_dict"] = False
    time_iterators(copy)
    return copy


def _require_copyable(loader: DataLoader[Any]) -> None:
    """Raises `SetupError` if a copy would go on yielding the original's batches."""
    warn_of_versions("torch")
    if any(kind.__module__.startswith("accelerate.") for kind in type(loader).__mro__):
        warn_of_versions("accelerate")
        if not _inner_name(loader):
            raise _PREPARED.missing(f"{type(loader).__name__}.{_ACCELERATES}")
    if innermost(loader) is loader and loader.persistent_workers:
        _WORKERS.check(loader, "_iterator")


def kept_copy(loader: Any, purpose: str, **changes: Any) -> DataLoader[Any]:
    """`with_changes(loader, **changes)`, but the same copy at each call for one `purpose`.

    So its workers, its count of epochs and its saved state last as the loader's own would.
    """
    from torch.utils.data import DataLoader

    if type(loader) is DataLoader and not loader.persistent_workers:  # nothing outlasts an epoch
        return with_changes(loader, **changes)
    copies = vars(loader).setdefault(_KEPT, _Copies())
    kept: _Kept | None = copies.get(purpose)
    if kept and kept.original() is not loader:  # `copy.copy` shared them with another loader
        kept, copies = None, _Copies()
        vars(loader)[_KEPT] = copies
    if kept is None or not kept.update():
        replaced = {_ACCELERATES, _FABRICS, *changes}
        kept = copies[purpose] = _Kept(loader, with_changes(loader, **changes), replaced)
    return kept.copy


class _Kept:
    """A copy, and the original's attributes when it was last brought up to date."""

    def __init__(self, original: Any, copy: DataLoader[Any], replaced: set[str]) -> None:
        self.original, self.copy, self._replaced = weakref.ref(original), copy, replaced
        self._seen = _settings(original)
        self._base: _Kept | None = None
        self._link: _StateLink | None = None
        if inner := _inner_name(original):
            self._base = _Kept(self._seen[inner], vars(copy)[inner], replaced)
        elif "next_iter_state" in vars(original):
            self._link = _StateLink(original, copy)

    def update(self) -> bool:
        """Passes on what was since set on the original. Returns False if that needs a new copy."""
        now = _settings(self.original())
        changed = {k: v for k, v in now.items() if k not in self._seen or v is not self._seen[k]}
        if changed.keys() & self._replaced or (self._base and not self._base.update()):
            return False
        vars(self.copy).update(changed)
        self._seen = now
        if self._link:
            self._link.take_loaded_state()
        return True


class _Copies(dict[str, _Kept]):
    """A loader's kept copies, which pickling or deep copying it leaves behind."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copies, ()


def _settings(loader: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(loader).items() if key not in _NOT_SETTINGS}


class _StateLink:
    """Lets a torchdata `StatefulDataLoader` and its copy share one saved position."""

    def __init__(self, original: Any, copy: Any) -> None:
        _STATE.check(original, "_get_iterator", "_iterator", "_initial_iter_for_state_dict")
        # A cycle would keep the workers alive.
        self._original, self._copy = weakref.ref(original), weakref.ref(copy)
        self._taken: Any = None
        self._get_iterator = copy._get_iterator
        vars(copy)["_get_iterator"] = self._start
        self.take_loaded_state()

    def take_loaded_state(self) -> None:
        original, copy = self._original(), self._copy()
        if original is None or copy is None:
            return
        # Asking for the state before an epoch moves it into an iterator, which waits unused.
        waiting = original._iterator if original._initial_iter_for_state_dict else None
        loaded = original.next_iter_state if waiting is None else waiting
        if loaded is not None and loaded is not self._taken:
            self._taken = loaded
            copy.load_state_dict(loaded if waiting is None else waiting.state_dict())

    def _start(self) -> Any:
        self.take_loaded_state()
        iterator = self._get_iterator()
        self._taken = None
        if (original := self._original()) is not None:
            original.next_iter_state, original._initial_iter_for_state_dict = None, False
            original._iterator = _CopysIterator(iterator)
        return iterator


class _CopysIterator:
    """Stands in for the original's iterator, to give the state of the copy's."""

    def __init__(self, iterator: Any) -> None:
        self.state_dict = iterator.state_dict

    def _reset(self, loader: Any) -> None:
        loader._iterator = loader._get_iterator()  # the original needs workers of its own
