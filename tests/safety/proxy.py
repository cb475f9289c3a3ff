"""A server in front of a test's own S3, which counts requests and can tamper with them."""

import http.client
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit


@contextmanager
def proxy(options, tamper=lambda method, path, forward: forward()):
    """Yields storage options and the requests. `tamper` gives a status, headers and a body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

            def forward():
                server = http.client.HTTPConnection(urlsplit(options["endpoint_url"]).netloc)
                server.request(self.command, self.path, body, dict(self.headers))
                with server.getresponse() as reply:
                    return reply.status, dict(reply.headers), reply.read()

            status, headers, content = tamper(self.command, self.path, forward)
            requests.append((self.command, self.path, len(content)))
            self.send_response_only(status)
            headers.pop("Transfer-Encoding", None)
            for header in {"Content-Length": str(len(content)), **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {**options, "endpoint_url": f"http://127.0.0.1:{server.server_port}"}, requests
        finally:
            server.shutdown()


def refusal(status, code, message="No."):
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
