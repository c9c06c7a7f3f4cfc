"""`make test-image`: builds the aggregator's image with buildah, and runs a job through it.

It takes minutes and needs root, so it lies outside `tests/`. On Debian, first install buildah and
debootstrap. It reads BASE_IMAGE, PIP_INDEX_URL, PIP_CERT and DEBIAN_MIRROR from the environment.
"""

import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import demo, train_digits
from tests.end_to_end.test_docker import USER_ID
from tests.support.jobs import write_ranks
from tests.support.processes import REPOSITORY, run, started, torchrun

pytestmark = pytest.mark.timeout(900)


@dataclass(frozen=True)
class Container:
    buildah: list
    name: str
    config: dict

    def command(self, *arguments, volume=None):
        mounts = ["--volume", f"{volume}:/evals"] if volume else []
        return [*self.buildah, "run", "--isolation", "chroot", *mounts, self.name, "--", *arguments]


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    programs = ["buildah"] if os.environ.get("BASE_IMAGE") else ["buildah", "debootstrap"]
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        pytest.exit(f"Run this as root, with {' and '.join(programs)} installed.", returncode=2)
    store, image = tmp_path_factory.mktemp("store"), "localhost/gatherless-aggregator"
    buildah = ["buildah", "--storage-driver", "vfs", "--root", store, "--runroot", store / "run"]
    try:
        run([REPOSITORY / "docker/build.sh", store, image], timeout=800)
        print("\n" + run([*buildah, "images", "--format", "{{.Name}} {{.Size}}"]).stdout)
        described = json.loads(run([*buildah, "inspect", "--type", "image", image]).stdout)
        name = run([*buildah, "from", "--pull-never", image]).stdout.strip()
        yield Container(buildah, name, described["OCIv1"]["config"])
    finally:
        shutil.rmtree(store, ignore_errors=True)  # vfs keeps a whole copy of each layer


def test_it_has_no_root_and_no_torch(container):
    assert run(container.command("id", "-u")).stdout.split() == [str(USER_ID)]
    run(container.command("test", "-w", "/evals"))
    assert "No module named 'torch'" in (
        run(container.command("python", "-c", "import torch"), check=False).stderr
    )
    # The build deletes parts of these two packages.
    run(container.command("python", "-c", "import pandas, pyarrow.parquet"))


def test_it_follows_a_job_and_stops_on_sigterm(container, tmp_path):
    volume, weights = tmp_path / "volume", tmp_path / "weights.pt"
    volume.mkdir()
    volume.chmod(0o777)
    daemon = [*container.config["Entrypoint"], *container.config["Cmd"]]
    options = ["--json", "--metrics", ",".join(demo.METRICS)]
    # An engine signals the entry point's own process. buildah would kill it instead.
    tell_pid = ["sh", "-c", 'echo $$; exec "$@"', "sh"]
    with started(container.command(*tell_pid, *daemon, *options, volume=volume)) as sidecar:
        pid = int(sidecar.stdout.readline())
        assert any("Watching /evals" in line for line in sidecar.stderr)
        # The job runs outside as another user, so it has to leave its folders open.
        torchrun(3, train_digits.__file__, volume / "digits", "--weights", weights, umask=0)
        lines = [sidecar.stdout.readline() for _ in range(train_digits.EPOCHS)]
        assert b"/opt/gatherless/bin/aggregator" in Path(f"/proc/{pid}/cmdline").read_bytes()
        os.kill(pid, signal.SIGTERM)
        assert sidecar.wait(60) == 0, sidecar.stderr.read()

    results = sorted(map(json.loads, lines), key=lambda result: result["step"])
    assert [(one["step"], one["state"], one["samples"], one["duplicates"]) for one in results] == [
        (epoch, "complete", train_digits.TEST_SAMPLES, 2) for epoch in range(train_digits.EPOCHS)
    ]
    predictions = volume / Path(results[-1]["predictions"]).relative_to("/evals")
    assert predictions.stat().st_uid == USER_ID

    model = train_digits.make_model()
    model.load_state_dict(torch.load(weights))
    images, target = train_digits.load_split()[1].tensors
    expected = demo.with_sklearn(model(images).detach(), target, range(len(target)))
    found = [results[-1]["metrics"][name] for name in demo.METRICS]
    assert found == pytest.approx(expected, abs=1e-9)


def test_it_says_when_it_cannot_write_the_volume(container, tmp_path):
    volume = tmp_path / "volume"
    write_ranks(volume, [[(np.arange(2), {"pred": np.ones(2), "target": np.ones(2)})]], size=2)
    for path in (volume, *volume.rglob("*")):
        path.chmod(0o755)
    done = run(
        container.command("aggregator", "run", "/evals", "--json", volume=volume), check=False
    )
    assert done.returncode == 1
    assert "Permission denied" in json.loads(done.stdout)["error"]
