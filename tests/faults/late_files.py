"""Makes this process see other processes' files late and out of order, as a host on NFS may."""

import errno
import os
import random
import time
from functools import cache

from writer.storage import folder as storage
from writer.storage.local_store import LocalStore


def see_files_late(seed, share, longest_seconds):
    """Delays a `share` of the files. Being listed and being readable are delayed separately."""
    own = set()

    @cache
    def visible_at(path, way):
        chance = random.Random(f"{seed} {way} {os.path.basename(path)}")
        return os.stat(path).st_mtime + chance.uniform(0, longest_seconds) * (
            chance.random() < share
        )

    def is_visible(path, way):
        try:
            return path in own or visible_at(path, way) <= time.time()
        except FileNotFoundError:
            return False

    class LateStore(LocalStore):
        def list(self, path):
            folders, files = super().list(path)
            return folders, [file for file in files if is_visible(f"{path}/{file}", "list")]

        def read(self, path, max_bytes):
            if not is_visible(path, "read"):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return super().read(path, max_bytes)

        def create(self, path, data):
            super().create(path, data)
            own.add(path)

        def replace(self, path):
            own.add(path)
            return super().replace(path)

        def changed_at(self, path):
            return time.monotonic_ns()  # the folder's own time would run ahead of its listing

    storage.LocalStore = LateStore
