"""How ranks agree on an attempt's id without waiting for each other.

The id is a job token, the same on every rank and new at every restart, plus this process's count
of opens for the root, name and step. A time, a port or a pid would repeat, so none is used.
"""

from __future__ import annotations

import os
import secrets
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

from writer.errors import SetupError
from writer.identity import environment_number, process_group

_PASS_ATTEMPT = "pass attempt= to Writer, the same on every rank and new for every evaluation"

_job_token: str | None = None
_opens: Counter[str] = Counter()


def next_attempt(step_path: str, world_size: int) -> str:
    if world_size == 1:
        # Not counted, or a rank that evaluates alone would fall out of step with the others.
        return secrets.token_hex(6)
    token = job_token()
    _opens[step_path] += 1
    return f"{token}-{_opens[step_path]}"


def job_token() -> str:
    global _job_token
    if _job_token is None:
        _job_token = _fetch_token()
    return _job_token


def prefetch_job_token() -> None:
    """Fetch while the store is surely up: under `mp.spawn` it goes when rank 0 exits."""
    if process_group():
        with suppress(SetupError):  # raised again by the Writer that needs the token
            job_token()


def _forget() -> None:
    global _job_token
    _job_token = None
    _opens.clear()


os.register_at_fork(after_in_child=_forget)


def _fetch_token() -> str:
    environment = os.environ
    agent_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if agent_store:
        _refuse_shared_store_across_nodes()
    if process_group() or agent_store:
        return _token_from_store()
    job, step = environment.get("SLURM_JOB_ID"), environment.get("SLURM_STEP_ID")
    # torchrun restarts its workers within one Slurm step, so the step does not tell them apart.
    if job and step and "TORCHELASTIC_RESTART_COUNT" not in environment:
        return f"slurm{job}.{step}.{environment_number('SLURM_RESTART_COUNT') or 0}"
    raise SetupError(
        "The ranks have nothing safe by which to tell this run from an earlier one. Call "
        "torch.distributed.init_process_group before opening the Writer, launch with torchrun or "
        f"srun, or {_PASS_ATTEMPT}."
    )


def _refuse_shared_store_across_nodes() -> None:
    nodes = environment_number("GROUP_WORLD_SIZE") or 1
    if nodes > 1 and environment_number("TORCHELASTIC_MAX_RESTARTS"):
        raise SetupError(
            "torchrun's store outlives a restart and each node counts its own restarts, so a "
            "restarted rank could join a dead attempt. Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "
            f"for torchrun on every node (with --rdzv-backend=c10d), or {_PASS_ATTEMPT}."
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
    except (RuntimeError, ImportError, KeyError) as error:
        raise SetupError(
            f"Could not reach the job's store to learn the attempt ({str(error).splitlines()[0]}). "
            "Under mp.spawn rank 0 hosts the store, and it may have exited. Call indexed(loader) "
            "straight after init_process_group, keep rank 0 alive until every rank has opened its "
            f"first Writer, or {_PASS_ATTEMPT}."
        ) from error


def _open_store() -> Any:
    if distributed := process_group():
        return distributed.distributed_c10d._get_default_store()
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(address, port, is_master=False, timeout=timedelta(seconds=60))
