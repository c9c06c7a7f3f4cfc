"""Starts the jobs in `scripts`, and reads what they leave behind."""

import json
import socket
import sys
from contextlib import ExitStack

from aggregator import aggregate
from tests.support.processes import PROGRAMS, REPOSITORY, run, started, torchrun

# gloo can hang when it starts again on torchrun's store, unless it connects only when needed.
GLOO = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_GLOO_LAZY_INIT": "1",
}


def script(name, *arguments):
    return ["-m", f"tests.writer.identity.scripts.{name}", *arguments]


def python(job, **env):
    return run([sys.executable, *job], env={**GLOO, **env}, cwd=REPOSITORY).stdout.strip()


def one_node(ranks, *arguments):
    return torchrun(ranks, *arguments, env=GLOO, cwd=REPOSITORY).stdout


def two_nodes(backend, *arguments, **env):
    """Two torchrun agents with one rank each. Returns what each printed."""
    command = [
        PROGRAMS / "torchrun",
        "--nnodes=2",
        f"--rdzv-backend={backend}",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--local-addr=127.0.0.1",
    ]
    with ExitStack() as stack:
        agents = []
        for node in range(2):
            role = [f"--node-rank={node}", f"--rdzv-conf=is_host={node == 0}"]
            agent = started([*command, *role, *arguments], {**GLOO, **env}, cwd=REPOSITORY)
            agents.append(stack.enter_context(agent))
        outputs = [agent.communicate(timeout=240) for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    return [stdout.strip() for stdout, _ in outputs]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read_report(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def newest(folder, name="eval"):
    (result,) = aggregate(folder / "evals" / name)
    return result


def outcome(folder, name="eval"):
    result = newest(folder, name)
    return result.state, result.world_size, result.metrics.get("mean:value")


def attempts(folder, name="eval"):
    return {path.name for path in folder.glob(f"evals/{name}/0/*")}
