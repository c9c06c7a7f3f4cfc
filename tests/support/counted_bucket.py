"""A bucket in memory that counts its requests, and a watcher on an injected clock."""

import io
from collections import defaultdict
from contextlib import contextmanager

from aggregator.settings import Settings
from aggregator.watch import watcher as watch
from tests.support.clock import Clock
from writer.storage.buckets.limits import StoreUnavailable
from writer.storage.folder import Folder


class MemoryBucket:
    """It refuses to write a path for which `refuses` holds."""

    def __init__(self):
        self.files, self.folders = defaultdict(dict), defaultdict(set)
        self.refuses = lambda path: False

    def list(self, path):
        return list(self.folders.get(path, ())), list(self.files.get(path, ()))

    def read(self, path, max_bytes):
        folder, _, name = path.rpartition("/")
        if (data := self.files.get(folder, {}).get(name)) is None:
            raise FileNotFoundError(path)
        return data

    def create(self, path, data):
        folder, _, name = path.rpartition("/")
        if name in self.files[folder]:
            raise FileExistsError(path)
        self._put(path, data)

    @contextmanager
    def replace(self, path):
        yield (stream := io.BytesIO())
        self._put(path, stream.getvalue())

    def _put(self, path, data):
        if self.refuses(path):
            raise OSError(f"403 for {path}")
        folder, _, name = path.rpartition("/")
        self.files[folder][name] = bytes(data)
        while folder.count("/") > 2:
            folder, _, name = folder.rpartition("/")
            self.folders[folder].add(name)

    def delete(self, path):
        folder, _, name = path.rpartition("/")
        self.files[folder].pop(name, None)

    def delete_folder(self, path):
        pass

    def location(self, path):
        return path

    def changed_at(self, path):
        return None


class Counted:
    """Passes calls on to a store, and notes those that are requests. Those may be `cut`."""

    def __init__(self, store):
        self._store, self.requests = store, []
        self.cut = lambda name, path: None  # or the errno to fail with

    def __getattr__(self, name):
        def call(path, *arguments):
            if name in ("list", "read", "create", "replace", "delete"):
                self.requests.append((name, path))
                if code := self.cut(name, path):
                    raise StoreUnavailable(code, "the request was cut", path)
            return getattr(self._store, name)(path, *arguments)

        return call


class Watching:
    """Scans as the daemon does, on a clock of its own."""

    def __init__(self, top, **options):
        top = top if isinstance(top, Folder) else Folder.at(top)
        self.clock, self.store = Clock(), Counted(top.store)
        self.requests = self.store.requests
        settings = Settings(predictions=False)
        self._watcher = watch.Watcher(
            Folder(top.path, self.store), settings, clock=self.clock, **options
        )

    def run(self, seconds):
        """Returns the results of so many seconds. `requests` then holds theirs."""
        self.requests.clear()
        results = []
        for _ in range(round(seconds / watch.SCAN_SECONDS)):
            results += self._watcher.scan()
            self.clock.now += watch.SCAN_SECONDS
        return results

    def busiest_minute(self, minutes):
        counts = []
        for _ in range(minutes):
            assert self.run(60) == []
            counts.append(len(self.requests))
        return max(counts)
