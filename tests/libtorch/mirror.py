"""A web server on loopback for a folder, with the faults of real ones."""

import contextlib
import http.server
import re
import threading
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Mirror(http.server.ThreadingHTTPServer):
    """`with Mirror(folder) as mirror`. It also answers as a proxy would, for any host's name."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (target, headers)
        self.sent = 0
        self.answer = None  # (status, type, body) in place of any file
        self.cut_every = None  # bytes after which a connection drops
        self.budget = None  # bytes after which nothing more is sent
        self.ranges = True
        self.pause = 0.0  # seconds for each block

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        """Clients hang up early, and are killed."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        mirror.requests.append((self.path, self.headers))
        file = mirror.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if mirror.answer or not file.is_file():
            status, kind, body = mirror.answer or (404, "text/plain", b"no such file")
            self._head(status, {"Content-Type": kind, "Content-Length": len(body)})
            self.wfile.write(body)
            return
        size = file.stat().st_size
        asked = mirror.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), min(size, int(asked[2]) + 1)) if asked else (0, size)
        headers = {"Content-Length": stop - start, "ETag": f'"{file.stat().st_mtime_ns}"'}
        if file.suffix == ".html":
            headers["Content-Type"] = "text/html"
        if asked:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._head(206 if asked else 200, headers)
        stop = min(stop, start + (mirror.cut_every or size))
        if mirror.budget is not None:
            stop = min(stop, start + max(0, mirror.budget - mirror.sent))
        with file.open("rb") as stream, contextlib.suppress(ConnectionError):
            while start < stop:
                time.sleep(mirror.pause)
                count = min(1 << 20, stop - start)
                mirror.sent += count
                start += self.connection.sendfile(stream, start, count)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass
