"""A real Prometheus on loopback, and requests that go through no proxy."""

import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.processes import started
from tests.support.s3_server import free_ports

needs_prometheus = pytest.mark.skipif(
    not shutil.which("prometheus"), reason="`prometheus` is not on PATH"
)


def fetch(address, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(address, headers=headers), timeout=120) as reply:
        return reply.read()


@contextmanager
def scraping(address, folder):
    """Yields a function that gives a query's labels and values, which are none until a scrape."""
    target, listen = urllib.parse.urlsplit(address).netloc, f"127.0.0.1:{free_ports(1)[0]}"
    job = {"job_name": "evals", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (config := folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address={listen}"]
    command.append(f"--storage.tsdb.path={folder / 'series'}")
    with started(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:

        def query(text):
            assert process.poll() is None, "Prometheus exited"
            try:
                reply = fetch(f"http://{listen}/api/v1/query?query={urllib.parse.quote(text)}")
            except OSError:  # it is still starting
                return []
            found = json.loads(reply)["data"]["result"]
            return [(one["metric"], float(one["value"][1])) for one in found]

        yield query
