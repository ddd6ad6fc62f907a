"""A mock server with as much of Google Cloud Storage's JSON API as pyarrow uses, on loopback."""

import contextlib
import json
import re
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    """Answers one connection's requests from the server's dictionary of objects."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def answer(self, body=b"", status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def described(self, name):
        """Return an object's metadata."""
        data, when = self.server.objects[name]
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(len(data)),
            "generation": "1",
            "updated": when,
            "timeCreated": when,
        }

    def store(self, name, data):
        self.server.objects[name] = data, datetime.now(UTC).isoformat().replace("+00:00", "Z")
        self.answer(self.described(name))

    def listing(self, prefix="", delimiter="", **_):
        """List the objects under a prefix. With a delimiter, folders come as prefixes and not as items."""
        names = sorted(name for name in list(self.server.objects) if name.startswith(prefix))
        deep = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = {prefix + name[len(prefix) :].partition(delimiter)[0] + delimiter for name in deep}
        self.answer(
            {"items": [self.described(name) for name in names if name not in deep], "prefixes": sorted(folders)}
        )

    def upload(self, query, body):
        if query.get("uploadType") == "resumable":
            self.server.uploads[key := uuid.uuid4().hex] = [query.get("name") or json.loads(body)["name"], b""]
            return self.answer(Location=f"http://{self.headers['Host']}/upload/session?upload={key}")
        upload = self.server.uploads[query["upload"]]
        upload[1] += body
        if self.headers.get("Content-Range", "").endswith("/*"):
            return self.answer(status=308, Range=f"bytes=0-{len(upload[1]) - 1}")
        return self.store(*upload)

    def handle_request(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/o/")[2])
        if url.path.startswith("/upload/"):
            return self.upload(query, body)
        if not name:
            return self.listing(**query) if url.path.endswith("/o") else self.answer({"name": "bucket"})
        if name not in self.server.objects:
            return self.answer({"error": {"code": 404, "message": "No such object"}}, 404)
        if self.command == "DELETE":
            del self.server.objects[name]
            return self.answer(status=204)
        if query.get("alt") != "media":
            return self.answer(self.described(name))
        start = re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1]
        return self.answer(self.server.objects[name][0][int(start) :], **{"x-goog-generation": 1})

    do_GET = do_POST = do_PUT = do_DELETE = handle_request


@contextlib.contextmanager
def gcs_store():
    """Run the server, and yield the location of an empty store on it.

    The location is anonymous, so the client asks no metadata server for credentials.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.uploads = {}, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            address = f"127.0.0.1:{server.server_address[1]}"
            yield f"gs://anonymous@bucket/store?scheme=http&endpoint_override={address}"
        finally:
            server.shutdown()
