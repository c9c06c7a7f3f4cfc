"""Notices any communication through torch.distributed, on any thread and by any alias."""

import sys
import threading
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed import distributed_c10d

LOCAL_QUERIES = {"is_initialized", "get_rank", "get_world_size"}
WATCHED = set(distributed_c10d.__all__) - LOCAL_QUERIES


@contextmanager
def collectives():
    """A list of what was called, complete when the block ends."""
    seen = []

    def watch(frame, event, _):
        code = frame.f_code
        in_torch = event == "call" and code.co_filename == distributed_c10d.__file__
        if in_torch and code.co_name in WATCHED:
            seen.append(code.co_name)

    # The group's own count also catches calls that go straight to C++.
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        yield seen
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    if count() != before:
        seen.append("counted by the group")
