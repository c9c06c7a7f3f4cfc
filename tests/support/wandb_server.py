"""A stand-in for W&B's server on loopback, for its real client. It knows of deleted runs."""

import gzip
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "1", "name": "p", "entity": {"id": "1", "name": "team"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_packed = self.headers["Content-Encoding"] == "gzip"
        request = json.loads(gzip.decompress(body) if is_packed else body)
        if self.path.endswith("/file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.history[self.path.split("/")[-2]] += map(json.loads, lines)
            return self._reply(200, {})
        run = (request.get("variables") or {}).get("name")
        if "createRunFiles" in request["query"]:
            return self._reply(200, {"data": {"createRunFiles": {"files": []}}})
        if "upsertBucket" not in request["query"]:
            viewer = {"id": "1", "entity": "team", "username": "user"}
            return self._reply(200, {"data": {"viewer": viewer, "model": PROJECT}})
        if run in self.server.deleted:
            # The status and the words are those in wandb/wandb#4897 and #10669.
            message = f"run {run} was previously created and deleted; try a new run id"
            return self._reply(409, {"errors": [{"message": message}]})
        bucket = {"id": run, "name": run, "project": PROJECT}
        return self._reply(200, {"data": {"upsertBucket": {"bucket": bucket}}})

    def _reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    """`history` has each run's rows, and the ids in `deleted` are refused."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.deleted = defaultdict(list), set()
        server.environment = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "WANDB_API_KEY": "0" * 40,
        }
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
