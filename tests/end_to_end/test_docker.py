"""The compose file, as docker-compose reads it. `make test-image` tests the image itself."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.processes import REPOSITORY, run

pytestmark = pytest.mark.slow
USER_ID = 1000


@pytest.fixture(scope="module")
def services():
    config = ["docker-compose", "--file", REPOSITORY / "docker/compose.yaml", "config"]
    if not shutil.which(config[0]) or "--format" not in run([*config, "--help"]).stdout:
        pytest.skip("needs docker-compose 2 or newer")
    done = run([*config, "--format", "json"])
    assert not done.stderr
    return json.loads(done.stdout)["services"]


def test_the_job_and_the_sidecar_write_one_volume_as_one_user(services):
    job, sidecar = services["job"], services["aggregator"]
    assert job["user"] == sidecar["user"] == f"{USER_ID}:{USER_ID}"
    assert job["volumes"] == sidecar["volumes"]
    (volume,) = job["volumes"]
    assert not volume.get("read_only")
    assert sidecar["command"] == ["watch", volume["target"]]
    assert Path(job["command"][-1]).is_relative_to(volume["target"])


def test_the_compose_file_names_stages_and_a_script_that_exist(services):
    for name, service in services.items():
        build = service["build"]
        dockerfile = Path(build["context"], build["dockerfile"]).read_text()
        assert build["target"] == name
        assert name in re.findall(r"^FROM \S+ AS (\S+)$", dockerfile, re.MULTILINE)
    script = Path(services["job"]["command"][-2])
    assert (REPOSITORY / script.relative_to("/opt")).is_file()
