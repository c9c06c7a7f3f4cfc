"""Which rank this process is, among how many."""

from __future__ import annotations

import multiprocessing
import os
import sys
from types import ModuleType

from writer.errors import InputError, SetupError
from writer.format.records import MAX_WORLD_SIZE

_ASK = (
    "Call torch.distributed.init_process_group first, set RANK and WORLD_SIZE, or pass rank= and "
    "world_size= to Writer (rank=0, world_size=1 if this process evaluates alone)."
)


def process_group() -> ModuleType | None:
    """`torch.distributed` if its default group is up. Never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        rank, world_size = _discover()
    if rank is None or world_size is None:
        raise InputError("Give both rank= and world_size=, or neither.")
    if not 0 <= rank < world_size <= MAX_WORLD_SIZE:
        raise InputError(
            f"rank={rank} and world_size={world_size} do not fit together. "
            f"They need 0 <= rank < world_size <= {MAX_WORLD_SIZE:,}."
        )
    return rank, world_size


def environment_number(name: str) -> int | None:
    text = os.environ.get(name)
    if not text:
        return None
    try:
        return int(text)
    except ValueError:
        raise SetupError(f"{name}={text!r} in the environment must be an integer.") from None


def _discover() -> tuple[int, int]:
    if distributed := process_group():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = environment_number("RANK"), environment_number("WORLD_SIZE")
    if rank is not None and world_size is not None:
        return rank, world_size
    # Taking rank 0 of 1 in any of these cases would score one share as if it were the whole.
    if rank or (world_size or 1) > 1:
        raise SetupError(f"Only one of RANK and WORLD_SIZE is set. {_ASK}")
    slurm_tasks = environment_number("SLURM_STEP_NUM_TASKS") or environment_number("SLURM_NTASKS")
    if (slurm_tasks or 1) > 1:
        raise SetupError(f"This is one of {slurm_tasks} Slurm tasks, with no rank. {_ASK}")
    mpi_size = environment_number("OMPI_COMM_WORLD_SIZE") or environment_number("PMI_SIZE")
    if (mpi_size or 1) > 1:
        raise SetupError(f"This is one of {mpi_size} MPI processes, with no rank. {_ASK}")
    if multiprocessing.parent_process() is not None:
        raise SetupError(f"This is a multiprocessing child, with no rank. {_ASK}")
    return 0, 1
