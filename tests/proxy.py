"""An HTTP proxy on loopback that stands in front of one of the tests' servers, and can be told to misbehave."""

import contextlib
import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Passes a request on to the server, unless the proxy's `meddle` gives a status to answer with."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        status = self.server.meddle(self.command, self.path)
        headers, answer = [("Content-Length", "0")], b""
        if status is None:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                status, headers, answer = response.status, response.getheaders(), response.read()
        with contextlib.suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = forward


@contextlib.contextmanager
def proxy_to(port, own_port=0):
    """Run a proxy for the server at `port`. When the block ends, its clients see that server go down.

    Set its `meddle(method, path)` to a function that returns a status to answer with, or None to pass a request on.
    """
    with ThreadingHTTPServer(("127.0.0.1", own_port), Handler) as proxy:
        proxy.connections = []
        proxy.target, proxy.requests, proxy.meddle = port, [], lambda method, path: None
        proxy.address = f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            for connection in proxy.connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
