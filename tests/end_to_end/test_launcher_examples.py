"""Runs the files in examples/launchers on one machine. The kubelet is played here."""

import json
import os
import sys
from contextlib import ExitStack

import pandas as pd
import pytest
import yaml

from tests.support.launch import GLOO, free_port
from tests.support.processes import PROGRAMS, REPOSITORY, run, started

pytestmark = pytest.mark.slow

LAUNCHERS = REPOSITORY / "examples" / "launchers"
RESOURCES = {
    one["kind"]: one for one in yaml.safe_load_all((LAUNCHERS / "kubernetes.yaml").read_text())
}
POD = RESOURCES["Job"]["spec"]["template"]["spec"]
(SIDECAR,), (JOB,) = POD["initContainers"], POD["containers"]

SETTINGS = ("ROOT", "RANKS_PER_NODE", "MASTER_ADDR", "MASTER_PORT")

# In torchrun's place: node 0 logs 2 samples of SIZE, and exits with STATUS.
SMALL_JOB = f"""#!{sys.executable}
import os, sys
if "--node-rank=0" in sys.argv:
    from writer import Writer
    with Writer(sys.argv[-1], size=int(os.environ["SIZE"]), rank=0, world_size=1) as writer:
        writer.log([0, 1], pred=[1, 0], target=[1, 1])
    sys.exit(int(os.environ["STATUS"]))
"""


class Cluster:
    """Each launcher returns its exit status, and what its first node printed."""

    def __init__(self, folder):
        self.root, self._programs = folder / "shared evals", folder / "bin"
        self._programs.mkdir()
        self.env = {
            **GLOO,
            "PATH": os.pathsep.join([str(self._programs), str(PROGRAMS), os.environ["PATH"]]),
            "ROOT": str(self.root),
            "RANKS_PER_NODE": "1",
            "MASTER_PORT": str(free_port()),
        }

    def install(self, name, text):
        (self._programs / name).write_text(text)
        (self._programs / name).chmod(0o755)

    def two_nodes(self):
        script = LAUNCHERS / "two_nodes.sh"
        with ExitStack() as stack:
            nodes = [
                stack.enter_context(started([script, node, "127.0.0.1", self.root], self.env))
                for node in range(2)
            ]
            return finish(nodes)

    def kubernetes(self, sidecars=True):
        with ExitStack() as stack:
            pods = range(RESOURCES["Job"]["spec"]["completions"])
            beside = [stack.enter_context(self._container(SIDECAR, i)) for i in pods if sidecars]
            outcome = finish([stack.enter_context(self._container(JOB, i)) for i in pods])
            if sidecars:
                first, other = beside
                assert "step 0: " in first.stdout.readline()
                assert [first.poll(), other.poll()] == [None, None]  # or they would be restarted
                first.terminate()
                other.terminate()
                assert first.wait(60) == 0
                assert other.communicate(timeout=60) == ("", "")
            return outcome

    def _container(self, container, index):
        """It gets a local value for each setting that it declares, and for no other."""
        declared = {one["name"] for one in container["env"]}
        local = {**self.env, "MASTER_ADDR": "127.0.0.1"}
        env = {name: local[name] for name in local if name in declared or name not in SETTINGS}
        env["JOB_COMPLETION_INDEX"] = str(index)
        return started(container["command"], env, cwd=REPOSITORY)


def finish(processes):
    """A watcher left behind would hold the pipes open, and this would time out."""
    outputs = [process.communicate(timeout=240) for process in processes]
    print(*(text for output in outputs for text in output))
    return max(abs(process.returncode) for process in processes), outputs[0][0]


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def check_digits(root):
    """Reads what the launcher itself published: nothing is aggregated here."""
    for epoch in range(4):
        (attempt,) = (root / "eval" / str(epoch)).iterdir()
        result = json.loads((attempt / "metrics.json").read_text())
        rows = pd.read_parquet(attempt / "predictions.parquet")
        assert (result["state"], result["world_size"]) == ("complete", 2)
        assert rows["index"].tolist() == list(range(400))
        right = rows["logits"].map(lambda logits: logits.argmax()) == rows["target"]
        assert result["metrics"]["accuracy"] == pytest.approx(right.mean(), abs=1e-12)
    assert right.mean() > 0.7


@pytest.mark.parametrize("launcher", ["two_nodes", "kubernetes"])
def test_it_trains_and_scores_every_epoch(cluster, launcher):
    status, printed = getattr(cluster, launcher)()
    assert status == 0
    assert "step 3: complete" in printed
    check_digits(cluster.root)


def test_pod_0_scores_what_its_sidecar_has_not(cluster):
    cluster.install("torchrun", SMALL_JOB)
    cluster.env.update(SIZE="2", STATUS="0")
    status, printed = cluster.kubernetes(sidecars=False)
    assert status == 0
    assert "accuracy=0.5 " in printed


@pytest.mark.parametrize("launcher", ["two_nodes", "kubernetes"])
@pytest.mark.parametrize(
    ("size", "job_status", "expected"), [(3, 0, 1), (2, 7, 7)], ids=["evaluation", "training"]
)
def test_a_failure_is_the_exit_status(cluster, launcher, size, job_status, expected):
    cluster.install("torchrun", SMALL_JOB)
    cluster.env.update(SIZE=str(size), STATUS=str(job_status))
    status, printed = getattr(cluster, launcher)()
    assert status == expected
    assert ("step 0: failed" in printed) == (size == 3)


def test_the_two_node_script_explains_its_arguments():
    done = run([LAUNCHERS / "two_nodes.sh", "2", "127.0.0.1", "evals"], check=False)
    assert done.returncode == 2
    assert "NODE (0 or 1)" in done.stderr


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifest_fits_the_kubernetes_schema(version):
    import kubernetes_validate

    for resource in RESOURCES.values():
        assert kubernetes_validate.validate(resource, version, strict=True) == version
    misspelt = {**RESOURCES["Job"], "spec": {**RESOURCES["Job"]["spec"], "paralelism": 2}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_names_in_the_manifest_agree():
    claim, service, job = RESOURCES.values()
    name = job["metadata"]["name"]
    (volume,) = POD["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert service["spec"]["selector"] == {"job-name": name}
    assert POD["subdomain"] == service["metadata"]["name"]
    assert {"name": "MASTER_ADDR", "value": f"{name}-0.{POD['subdomain']}"} in JOB["env"]
    for container in (SIDECAR, JOB):
        (mount,) = container["volumeMounts"]
        (root,) = (one["value"] for one in container["env"] if one["name"] == "ROOT")
        assert mount["name"] == volume["name"]
        assert root.startswith(mount["mountPath"] + "/")
    dockerfile = (REPOSITORY / "docker" / "Dockerfile").read_text()
    assert f"COPY examples {JOB['workingDir']}/examples\n" in dockerfile
    assert "USER {runAsUser}:{runAsGroup}\n".format(**POD["securityContext"]) in dockerfile
