"""HTTP downloads that resume, and that time out on lack of progress rather than on the clock."""

from __future__ import annotations

import email.utils
import http.client
import re
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping
from urllib.parse import urlsplit

from .files import remove, sha256_file, size_of
from .findings import ERROR, Finding, Refusal, refuse

ATTEMPTS = 4  # in a row that bring no byte
WAITS = 5  # for a rate limit, in a row
LONGEST_WAIT = 330.0  # for one, unless the stall limit is longer; the hub counts in 5-minute windows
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


class Retries:
    """Decides after each failed request whether there is to be another, and waits for it."""

    def __init__(self, url: str, stall: float) -> None:
        self._url, self._stall = url, stall
        self.note_progress()

    def note_progress(self) -> None:
        self._failures, self._waits, self._active = 0, 0, time.monotonic()

    def wait(self, error: Exception, offset: int) -> None:
        asked = _asked_wait(error)
        if asked is None:
            self._unless_denied(error, offset)
        elif self._waits < WAITS and asked <= max(LONGEST_WAIT, self._stall):
            time.sleep(asked)
            self._waits, self._active = self._waits + 1, time.monotonic()
        else:
            cause = f"{self._url} limits the rate of requests, and asks to wait {asked:.0f} s."
            raise refuse("download-failed", cause, "Run again then; the download resumes.") from None

    def _unless_denied(self, error: Exception, offset: int) -> None:
        if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429):
            cause = f"{self._url} answered {error.code} {error.reason}."
            finding = Finding("download-denied", cause, "Check the address and your access.")
            raise Denied([finding], permanent=True) from None
        reason = error if isinstance(error, urllib.error.HTTPError) else getattr(error, "reason", error)
        self.back_off(str(reason), offset)

    def back_off(self, reason: str, offset: int, *, final: bool = False) -> None:
        """Wait before the next request, or refuse if there is to be none."""
        self._failures += 1
        if final or self._failures >= ATTEMPTS or time.monotonic() - self._active >= self._stall:
            cause = f"The download of {self._url} stopped at byte {offset}: {reason}."
            fix = "Check the network or proxy and run again; the download resumes."
            raise refuse("download-failed", cause, fix) from None
        time.sleep(0.25 * 2**self._failures)


def _open_range(url: str, start: int, stop: int, headers: Mapping[str, str], stall: float) -> Any:
    request = urllib.request.Request(url, headers={**headers, "Range": f"bytes={start}-{stop - 1}"})
    return urllib.request.build_opener(_Redirects).open(request, timeout=stall / 2)


def read_range(
    url: str, start: int, stop: int, *, headers: Mapping[str, str], stall: float
) -> Iterator[bytes]:
    """The bytes from `start` to `stop`, across dropped connections and rate limits."""
    retries = Retries(url, stall)
    while start < stop:
        try:
            with _open_range(url, start, stop, headers, stall) as reply:
                skip = 0 if reply.status == 206 else start  # a server may ignore the range
                given = reply.headers.get("Content-Range") if reply.status == 206 else None
                if given and not given.startswith(f"bytes {start}-"):
                    raise http.client.HTTPException(f"it sent {given[:60]!r} for another range")
                while start < stop:
                    block = reply.read1(min(READ, skip or stop - start))
                    if not block:
                        raise http.client.IncompleteRead(b"")
                    if skip:
                        skip -= len(block)
                        continue
                    start += len(block)
                    yield block
                    retries.note_progress()
        except (OSError, http.client.HTTPException) as error:
            retries.wait(error, start)


def _asked_wait(error: Exception) -> float | None:
    """The seconds for which a server asks to be left alone. Hugging Face says them in RateLimit."""
    if not (isinstance(error, urllib.error.HTTPError) and error.code in (429, 503)):
        return None
    after, limit = error.headers.get("Retry-After", "").strip(), error.headers.get("RateLimit", "")
    if re.fullmatch("[0-9]{1,9}", after):
        return float(after)
    if date := email.utils.parsedate_tz(after):
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    found = re.search(r";\s*t=([0-9]{1,9})", limit) if error.code == 429 else None
    return float(found[1]) if found else None


def hub_out_of_reach(cause: str, severity: str = ERROR) -> Finding:
    fix = (
        "Run again; a download resumes. If the host has no way to the hub, set https_proxy in its `env`, "
        "name a mirror in HF_ENDPOINT, or remove deploy.weights_from to have the weights sent."
    )
    return Finding("hub-unreachable", f"This host cannot download from the hub. {cause}", fix, severity)


def why_silent(url: str, timeout: float) -> str | None:
    """Why a server gives no answer of its own. None for any answer, also a refusal or a redirect."""

    class Stay(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> None:
            return None

    try:
        urllib.request.build_opener(Stay).open(url, timeout=timeout).close()
    except urllib.error.HTTPError as error:
        return str(error) if error.code in (407, 502, 504) else None  # those are a proxy's
    except (OSError, http.client.HTTPException) as error:
        return str(getattr(error, "reason", error))
    return None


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
    retries = Retries(url, stall)
    while True:
        try:
            with _open_range(url, 0, length, headers, stall) as reply:
                said = reply.headers
                size = said.get("Content-Range" if reply.status == 206 else "Content-Length", "")
                size = size.rpartition("/")[2].strip()
                edition = said.get("ETag") or said.get("Last-Modified", "")
                known = int(size) if size.isdecimal() else None
                return Offer(reply.status, said.get_content_type(), known, edition, reply.read(length))
        except (OSError, http.client.HTTPException) as error:
            retries.wait(error, 0)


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
