"""A hub on loopback that serves one model folder, and misbehaves on request."""

import hashlib
import http.server
import json
import re
import threading
import time
from pathlib import Path

HUGE = 1 << 29
_WEIGHTS = (".safetensors", ".gguf")


class FakeHub(http.server.ThreadingHTTPServer):
    def __init__(self, folder, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.folder = folder
        self.others = {}  # further repositories' folders, by name
        self.url = f"http://{address}:{self.server_port}"
        self.commit = "a" * 40
        self.token = None  # set, the model is gated
        self.cut_after = None  # bytes of a reply after which the connection drops
        self.delay = 0  # seconds before each 64 kB
        self.corrupt = False
        self.redirect_to = None
        self.ignores_ranges = False
        self.shift = 0  # bytes by which a reply misses its range
        self.limits = {}  # (method, part of a path): seconds for which it gets 429, from its first request
        self.limited = []  # the path of each 429
        self.reopens = {}
        self.sent = 0  # bytes of weights
        self.credentials = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        for start in range(0, len(body[: self.server.cut_after]) * (self.command == "GET"), 65536):
            time.sleep(self.server.delay)
            self.wfile.write(body[: self.server.cut_after][start : start + 65536])

    def do_GET(self):
        hub = self.server
        hub.credentials.append(self.headers.get("Authorization"))
        for (method, part), seconds in hub.limits.items():
            if method == self.command and part in self.path:
                now = time.monotonic()
                if now < hub.reopens.setdefault((method, part), now + seconds):
                    hub.limited.append(self.path)
                    return self.reply(429, Retry_After=seconds)
        folders = {"lab/tiny": hub.folder, **hub.others}
        folder = next((one for name, one in folders.items() if f"/{name}/" in self.path), None)
        if folder is None:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if self.path.startswith("/api/"):
            if not re.search("/revision/(main|[0-9a-f]{40})", self.path):
                return self.reply(404, X_Error_Code="RevisionNotFound")
            commit = hub.commit if "/main" in self.path else re.search("[0-9a-f]{40}", self.path)[0]
            files = filter(Path.is_file, folder.rglob("*"))
            siblings = [{"rfilename": str(file.relative_to(folder))} for file in files]
            return self.reply(
                200, json.dumps({"id": "lab/tiny", "sha": commit, "siblings": siblings}).encode()
            )
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.reply(401, X_Error_Code="GatedRepo")
        if hub.redirect_to and self.command == "GET":
            return self.reply(302, Location=hub.redirect_to + self.path)
        file = folder / self.path.partition("/resolve/")[2].partition("/")[2]
        if file.stat().st_size > HUGE:
            return self.reply_in_part(file)
        data = file.read_bytes()
        large = self.path.endswith(_WEIGHTS)  # the others lie in git, and have its hash
        etag = hashlib.sha256(data) if large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        facts = {"ETag": f'"{etag.hexdigest()}"', "X_Repo_Commit": hub.commit}
        if hub.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if wanted := not hub.ignores_ranges and re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start = int(wanted[1]) + hub.shift
            facts["Content_Range"] = f"bytes {start}-{wanted[2]}/{len(data)}"
            data = data[start : int(wanted[2]) + 1]
            hub.sent += len(data[: hub.cut_after]) * self.path.endswith(_WEIGHTS)
        return self.reply(206 if wanted else 200, data, **facts)

    def reply_in_part(self, file):
        """A sparse file, of which only ranges are served. Its name stands in for the content in its hash."""
        facts = {
            "ETag": f'"{hashlib.sha256(file.name.encode()).hexdigest()}"',
            "X_Repo_Commit": self.server.commit,
        }
        if self.command == "HEAD":
            return self.reply(200, Content_Length=file.stat().st_size, **facts)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with file.open("rb") as stream:
            stream.seek(start)
            self.server.sent += last + 1 - start
            return self.reply(206, stream.read(last + 1 - start), **facts)

    do_HEAD = do_GET
