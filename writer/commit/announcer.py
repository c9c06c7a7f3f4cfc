"""Posts an open attempt's notices from a thread, so that the loop does not wait for them."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from writer.format.notices import post_notices
from writer.storage.folder import Folder

# A watcher stops asking an attempt that has been still for about twice this long.
PAUSE_SECONDS = 20.0
WAIT_SECONDS = 2.0


class Announcer:
    """Posts a notice at once, and another whenever work goes on after a pause."""

    def __init__(self, attempt: Folder) -> None:
        self._attempt, self._active_at = attempt, 0.0
        self._thread: threading.Thread | None = None
        self.note_activity()

    def note_activity(self) -> None:
        # Not the monotonic clock, which stands still while the machine is suspended.
        before, self._active_at = self._active_at, time.time()
        if self._attempt.is_in_bucket and abs(self._active_at - before) > PAUSE_SECONDS:
            thread = threading.Thread(
                target=post_notices, args=[self._attempt], name="gatherless-notice", daemon=True
            )
            with suppress(RuntimeError):  # no thread can start while Python exits
                thread.start()
                self._thread = thread

    def close(self) -> None:
        """Gives a notice that is still under way a little time, since the process may exit."""
        self.note_activity()
        if self._thread:
            self._thread.join(WAIT_SECONDS)
