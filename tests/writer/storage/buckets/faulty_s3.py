"""A small S3 in memory, for the faults that a real server cannot be made to show."""

import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

PIECES = 40


class FaultyS3(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.access_keys = {}, []
        self.writes, self.lock = [], threading.Lock()  # each stored put's key and time
        self.honours_conditions = self.may_delete = True
        self.seconds_a_body = 0
        self.fault = lambda method, key: None  # or a status and S3's code for it
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
        }

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, url = self.server, urlsplit(self.path)
        key = unquote(url.path[1:].partition("/")[2])
        server.access_keys.append(re.search("Credential=([^/]+)", self.headers["Authorization"])[1])
        sizes = self.pieces(int(self.headers.get("Content-Length", 0)))
        body = b"".join(self.rfile.read(stop - start) for start, stop in sizes)
        if fault := server.fault(self.command, key):
            return self.reply(fault[0], f"<Error><Code>{fault[1]}</Code></Error>".encode())
        if self.command == "PUT":
            is_conditional = server.honours_conditions and "If-None-Match" in self.headers
            with server.lock:
                if is_stored := not (is_conditional and key in server.objects):
                    server.objects[key] = body
                    server.writes.append((key, time.monotonic()))
            return self.reply(200 if is_stored else 412)
        if self.command == "POST":  # which is how obstore deletes
            key = re.search("<Key>(.*)</Key>", body.decode())[1]
            said = f"<Error><Key>{key}</Key><Code>AccessDenied</Code><Message>No</Message></Error>"
            if server.may_delete:
                server.objects.pop(key, None)
                said = f"<Deleted><Key>{key}</Key></Deleted>"
            return self.reply(200, f"<DeleteResult>{said}</DeleteResult>".encode())
        if not key:
            return self.reply(200, self.listing(parse_qs(url.query).get("prefix", [""])[0]))
        return self.reply(200, server.objects[key]) if key in server.objects else self.reply(404)

    do_GET = do_HEAD = do_PUT = do_POST = answer

    def listing(self, prefix):
        keys = [key for key in list(self.server.objects) if key.startswith(prefix)]
        details = "<Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
        entries = {
            f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
            if slash
            else f"<Contents><Key>{escape(prefix + name)}</Key>{details}</Contents>"
            for name, slash, _ in (key.removeprefix(prefix).partition("/") for key in keys)
        }
        return f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>".encode()

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        for start, stop in self.pieces(len(body) * (self.command != "HEAD")):
            self.wfile.write(body[start:stop])

    def pieces(self, size):
        count = PIECES if self.server.seconds_a_body else 1
        for number in range(count * bool(size)):
            time.sleep(self.server.seconds_a_body / count)
            yield size * number // count, size * (number + 1) // count

    def log_message(self, *_):
        pass
