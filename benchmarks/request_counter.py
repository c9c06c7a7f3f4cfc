"""Counts the requests sent to an S3 server, by passing them on."""

from __future__ import annotations

import os
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest import mock
from urllib.parse import urlsplit

_REQUEST_LINE = re.compile(rb"(?:GET|HEAD|PUT|POST|DELETE) \S+ HTTP/1\.1\r\n")


def _pass_on(source: socket.socket, target: socket.socket, times: list[float]) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            times.extend(time.monotonic() for _ in _REQUEST_LINE.finditer(data))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def counting_requests() -> Iterator[list[float]]:
    """Stands in for `AWS_ENDPOINT_URL`, and gives a list that gains the time of each request."""
    endpoint, times = urlsplit(os.environ["AWS_ENDPOINT_URL"]), list[float]()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((endpoint.hostname, endpoint.port or 80)) as server:
                for end in (server, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                replies = (server, self.request, list[float]())
                threading.Thread(target=_pass_on, args=replies, daemon=True).start()
                _pass_on(self.request, server, times)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        try:
            with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=url):
                yield times
        finally:
            proxy.shutdown()
