"""A reverse proxy on loopback, which serves another server under a path prefix."""

import http.client
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextmanager
def proxying(address, prefix):
    """Yields the proxy. While its `is_down` is set, it answers 502 with a page of HTML."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, kind, body = 502, "text/html", b"<h1>Bad Gateway</h1>"
            if self.path.startswith(prefix) and not proxy.is_down:
                behind = http.client.HTTPConnection(urlsplit(address).netloc)
                with suppress(OSError, http.client.HTTPException):
                    behind.request("GET", self.path.removeprefix(prefix) or "/")
                    reply = behind.getresponse()
                    status, kind, body = reply.status, reply.headers["Content-Type"], reply.read()
                behind.close()
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.is_down, proxy.address = False, f"http://127.0.0.1:{proxy.server_port}{prefix}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
