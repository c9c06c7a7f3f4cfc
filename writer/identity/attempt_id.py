"""How ranks agree on an attempt's id without waiting for each other.

The id is a job token, the same on every rank and new at every restart, plus the count that
`writer.identity.opens` keeps. A time, a port or a pid would repeat, so none is relied on.
"""

from __future__ import annotations

import os
import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from writer.errors import SetupError
from writer.format.records import crc32
from writer.identity.rank import environment_number, process_group
from writer.libraries.private import Need

_START_GROUP = "Call torch.distributed.init_process_group before opening the Writer"
_PASS_ATTEMPT = "pass attempt= to Writer, the same on every rank and new for every evaluation"
_STORE = Need("torch", "Agreeing on an attempt", _PASS_ATTEMPT)

_job_token: str | None = None
# Weak, since a group that is kept alive keeps its store's port.
_group_of_token: Callable[[], object] | None = None


def job_token() -> str:
    """The job's token. Each new process group has its own, since its members may be new too."""
    global _job_token, _group_of_token
    distributed = process_group()
    group = distributed.group.WORLD if distributed else None
    is_new_group = group is not None and not (_group_of_token and _group_of_token() is group)
    if _job_token is None or is_new_group:
        _job_token = _fetch_token()
        _group_of_token = None if group is None else weakref.ref(group)
    return _job_token


def job_token_if_any() -> str | None:
    """The job's token, for ranks that have an attempt's id already and can do without it."""
    with suppress(SetupError):
        return job_token()
    # torchrun makes a folder for each agent and restart, with one inside it for each worker.
    logs = os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    is_one_agent = (
        "attempt_" in os.path.basename(logs) and os.environ.get("GROUP_WORLD_SIZE") == "1"
    )
    return crc32(os.fsencode(logs)) if is_one_agent and not process_group() else None


def prefetch_job_token() -> None:
    """Fetches the job's token early, while the store is surely up.

    Under `mp.spawn` the store goes when rank 0 exits.
    """
    if process_group():
        with suppress(SetupError):  # raised again by the Writer that needs the token
            job_token()


def _reset_after_fork() -> None:
    global _job_token
    _job_token = None


os.register_at_fork(after_in_child=_reset_after_fork)


def _fetch_token() -> str:
    environment = os.environ
    agent_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if agent_store:
        _refuse_shared_store_across_nodes()
    if process_group() or agent_store:
        return _token_from_store()
    # torchrun restarts its workers within one Slurm step, so the step does not tell them apart.
    if "TORCHELASTIC_RESTART_COUNT" in environment:
        raise SetupError(
            "torchrun is not sharing its store, so the ranks have nothing safe by which to tell "
            f"this run from an earlier one. {_START_GROUP}, or {_PASS_ATTEMPT}."
        )
    if token := _token_from_slurm():
        return token
    raise SetupError(
        "The ranks have nothing safe by which to tell this run from an earlier one. "
        f"{_START_GROUP}, launch them with torchrun or as the tasks of one srun, or "
        f"{_PASS_ATTEMPT}."
    )


def _token_from_slurm() -> str | None:
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    # A lone task, such as `srun --pty bash`, started these ranks itself and can do so again.
    if not job or not step or environment_number("SLURM_STEP_NUM_TASKS") == 1:
        return None
    restarts = environment_number("SLURM_RESTART_COUNT") or 0
    # A job inherits the count of a requeued job that submits it, so its own requeue can repeat
    # that count. srun's port tells the two apart, but a heterogeneous step may have several.
    is_ambiguous = restarts and "SLURM_HET_SIZE" not in os.environ
    port = environment_number("SLURM_STEP_LAUNCHER_PORT") if is_ambiguous else None
    return f"slurm{job}.{step}.{restarts}" + (f".{port}" if port else "")


def _refuse_shared_store_across_nodes() -> None:
    nodes = environment_number("GROUP_WORLD_SIZE") or 1
    if nodes == 1 or not environment_number("TORCHELASTIC_MAX_RESTARTS"):
        return
    if os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1":
        fix = (
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 is set but had no effect: torchrun's default "
            "static rendezvous ignores it. Keep it in torchrun's own environment and launch with"
        )
    else:
        fix = "Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 for torchrun on every node and launch with"
    raise SetupError(
        "torchrun's store outlives a restart and each node counts its own restarts, so a "
        f"restarted rank could join a dead attempt. {fix} --rdzv-backend=c10d "
        f"--rdzv-endpoint=HOST:PORT. Or use --max-restarts=0, or {_PASS_ATTEMPT}."
    )


def _token_from_store() -> str:
    # torchrun's store outlives its workers. A failure raises the restart count, but a node that
    # joins changes only the world size. Nodes count apart, so the count serves on one node only.
    one_node = (environment_number("GROUP_WORLD_SIZE") or 1) == 1
    restarts = environment_number("TORCHELASTIC_RESTART_COUNT") if one_node else None
    key = f"gatherless/job/{restarts}/{os.environ.get('GROUP_WORLD_SIZE')}"
    try:
        # The first rank to arrive sets the value, and every rank reads back what was set.
        return str(_open_store().compare_set(key, "", secrets.token_hex(6)).decode())
    except SetupError:
        raise
    except (RuntimeError, ImportError, KeyError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(
            f"Could not reach the job's store to learn the attempt ({cause}). Under mp.spawn, and "
            "wherever torchrun does not share its store, rank 0 hosts it and may have exited. Call "
            "indexed(loader) straight after init_process_group, keep rank 0 alive until every rank "
            f"has opened its first Writer, or {_PASS_ATTEMPT}."
        ) from error


def _open_store() -> Any:
    if distributed := process_group():
        return _STORE.get(distributed, "distributed_c10d._get_default_store")()
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(address, port, is_master=False, timeout=timedelta(seconds=60))
