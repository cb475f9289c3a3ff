"""A server in front of a test's own S3, which counts requests and can delay or tamper with them."""

import http.client
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    status: int
    sent: int
    received: int
    start: float
    end: float


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def proxy(options, tamper=lambda method, path, forward: forward(), delay=0, admit=lambda headers: None):
    """Yields options and the requests. `tamper` gives a status, headers and a body, as may `admit`."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def relay(self):
            start, body = time.monotonic(), self.rfile.read(int(self.headers.get("Content-Length", 0)))

            def forward():
                server = http.client.HTTPConnection(urlsplit(options["endpoint_url"]).netloc)
                server.request(self.command, self.path, body, dict(self.headers))
                with server.getresponse() as reply:
                    return reply.status, dict(reply.headers), reply.read()

            forward.body = body
            status, headers, content = admit(self.headers) or tamper(self.command, self.path, forward)
            time.sleep(max(0, start + delay - time.monotonic()))
            asked = self.command, unquote(self.path), self.headers.get("Range")
            requests.append(Request(*asked, status, len(body), len(content), start, time.monotonic()))
            self.send_response_only(status)
            headers.pop("Transfer-Encoding", None)
            for header in {"Content-Length": str(len(content)), **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            return

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    with _Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield {**options, "endpoint_url": f"http://127.0.0.1:{server.server_port}"}, requests
        finally:
            server.shutdown()


def in_series(requests):
    """The most requests of which each began after the one before had ended."""
    count, reached = 0, 0
    for each in sorted(requests, key=lambda each: each.end):
        if each.start >= reached:
            count, reached = count + 1, each.end
    return count


def refusal(status, code, message="No."):
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
