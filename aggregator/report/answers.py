"""Remembers the answers that took reading every shard, for as long as they hold."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec

from aggregator.report.summaries import key_of, version_of
from writer.format.result import Result

_KEPT = 32


class Answers:
    """Works out one answer at a time, and keeps the latest few as JSON."""

    def __init__(self) -> None:
        self._kept = OrderedDict[Hashable, msgspec.Raw]()
        self._working, self._keeping = threading.Lock(), threading.Lock()

    def get(
        self, question: Hashable, results: Sequence[Result], work: Callable[[], Any]
    ) -> msgspec.Raw:
        """Calls `work`, unless `question` has been answered for these versions of the results."""
        key = (question, *((key_of(one), version_of(one)) for one in results))
        if answer := self._recall(key):
            return answer
        with self._working:
            answer = self._recall(key) or msgspec.Raw(msgspec.json.encode(work()))
            with self._keeping:
                self._kept[key] = answer
                if len(self._kept) > _KEPT:
                    self._kept.popitem(last=False)
        return answer

    def _recall(self, key: Hashable) -> msgspec.Raw | None:
        with self._keeping:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)
