"""HTTP downloads that resume, and that time out on lack of progress rather than on the clock."""

from __future__ import annotations

import http.client
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping
from urllib.parse import urlsplit

from .files import remove, sha256_file, size_of
from .findings import Refusal, refuse

ATTEMPTS = 4  # in a row that bring no byte
READ = 1 << 16  # larger reads come back part empty, which fragments the heap


class Denied(Refusal):
    """The server answered, and the answer was no."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Keeps credentials from following a redirect to another server."""

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        request = super().redirect_request(req, fp, code, msg, headers, newurl)
        if request and urlsplit(newurl)[:2] != urlsplit(req.full_url)[:2]:
            request.remove_header("Authorization")
        return request


def read_range(
    url: str, start: int, stop: int, *, headers: Mapping[str, str], stall: float
) -> Iterator[bytes]:
    """The bytes from `start` to `stop`, across dropped connections."""
    opener = urllib.request.build_opener(_Redirects)
    failures, active = 0, time.monotonic()
    while start < stop:
        request = urllib.request.Request(url, headers={**headers, "Range": f"bytes={start}-{stop - 1}"})
        try:
            with opener.open(request, timeout=stall / 2) as reply:
                skip = 0 if reply.status == 206 else start  # a server may ignore the range
                while start < stop:
                    block = reply.read1(min(READ, skip or stop - start))
                    if not block:
                        raise http.client.IncompleteRead(b"")
                    if skip:
                        skip -= len(block)
                        continue
                    start += len(block)
                    yield block
                    failures, active = 0, time.monotonic()
        except (OSError, http.client.HTTPException) as error:
            failures += 1
            _back_off(url, start, error, failures, time.monotonic() - active >= stall)


@dataclass(frozen=True)
class Offer:
    """What a server has at an address."""

    status: int
    kind: str  # its Content-Type
    size: int | None
    edition: str  # changes when the file does, on a server that tells
    start: bytes


def peek(url: str, length: int, *, headers: Mapping[str, str], stall: float) -> Offer:
    """Ask for the first bytes, since signed addresses and some proxies refuse HEAD."""
    opener = urllib.request.build_opener(_Redirects)
    failures, began = 0, time.monotonic()
    while True:
        request = urllib.request.Request(url, headers={**headers, "Range": f"bytes=0-{length - 1}"})
        try:
            with opener.open(request, timeout=stall / 2) as reply:
                said = reply.headers
                size = said.get("Content-Range" if reply.status == 206 else "Content-Length", "")
                size = size.rpartition("/")[2].strip()
                edition = said.get("ETag") or said.get("Last-Modified", "")
                known = int(size) if size.isdecimal() else None
                return Offer(reply.status, said.get_content_type(), known, edition, reply.read(length))
        except (OSError, http.client.HTTPException) as error:
            failures += 1
            _back_off(url, 0, error, failures, time.monotonic() - began >= stall)


def _back_off(url: str, offset: int, error: Exception, failures: int, stalled: bool) -> None:
    """Wait for the next attempt, or refuse where there is to be none."""
    if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429):
        cause = f"{url} answered {error.code} {error.reason}."
        findings = refuse("download-denied", cause, "Check the address and your access.").findings
        raise Denied(findings, permanent=True) from None
    if failures >= ATTEMPTS or stalled:
        reason = error if isinstance(error, urllib.error.HTTPError) else getattr(error, "reason", error)
        cause = f"The download of {url} stopped at byte {offset}: {reason}."
        fix = "Check the network or proxy and run again; the download resumes."
        raise refuse("download-failed", cause, fix) from None
    time.sleep(0.25 * 2**failures)


def download(
    url: str,
    path: Path,
    *,
    size: int,
    sha256: str | None,
    read: Callable[[int, int], Iterator[bytes]],
    advance: Callable[[int], None] = lambda size: None,
) -> None:
    """Fetch to `path`, which appears only once it is whole. The caller holds a lock.

    `read(start, stop)` gives those bytes of the file at `url`.
    """
    partial = path.with_name(path.name + ".part")
    path.parent.mkdir(parents=True, exist_ok=True)
    resumed = size_of(partial)
    advance(resumed)
    with partial.open("ab") as stream:
        for block in read(resumed, size):
            stream.write(block)
            advance(len(block))
    found = sha256_file(partial) if sha256 else None
    if found != sha256 or size_of(partial) != size:
        remove(partial)
        if resumed:  # the damage may lie in what an earlier run left
            return download(url, path, size=size, sha256=sha256, read=read)
        cause = f"{url} has SHA-256 {found}, not {sha256}."
        raise refuse("download-corrupt", cause, "Check the proxy or mirror in between, then run again.")
    partial.replace(path)
