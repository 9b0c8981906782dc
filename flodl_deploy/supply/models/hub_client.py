"""Requests to the Hugging Face hub or its mirror.

`huggingface_hub` makes each request, and this joins them into downloads. Its `hf_hub_download` reads no
range, drops a partial file when a run ends and takes no stall limit. Its header reader gives no offsets, and
its `model_info` does not wait out a 429.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from flodl_modules.module_utils.base.diffs import hide_url_secrets
from flodl_modules.module_utils.base.download import LONGEST_WAIT, Retries
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.progress import Say

ANSWER_WAIT = 20.0


@dataclass(frozen=True)
class HubClient:
    """Asks the hub about one model. Every failure is a refusal."""

    name: str  # owner/name, and for a GGUF model a colon and its tag
    stall: float
    say: Say  # told when the hub makes us wait

    @property
    def repository(self) -> str:
        return self.name.partition(":")[0]

    def authorization(self, commit: str, file: str) -> str | None:
        """The header with which a host can read a file. The token stays here if the file is open to all."""
        import huggingface_hub

        url = self.url(commit, file)
        if (parts := urlsplit(url)).username:  # of a mirror
            login = unquote(f"{parts.username}:{parts.password or ''}")
            return f"Basic {base64.b64encode(login.encode()).decode()}"
        token = huggingface_hub.get_token()
        if token:
            with contextlib.suppress(Refusal), self.as_refusals():
                huggingface_hub.get_hf_file_metadata(url, token=False, timeout=min(ANSWER_WAIT, self.stall))
                return None
        return f"Bearer {token}" if token else None

    def read(self, commit: str, file: str, start: int, stop: int) -> Iterator[bytes]:
        """A range of a file. huggingface_hub waits out a rate limit, but resumes no reply that broke off."""
        from huggingface_hub.utils import httpx

        url = self.url(commit, file)
        retries = Retries(url, self.stall)
        while start < stop:
            with self.as_refusals():
                try:
                    for block in self._request_range(url, start, stop):
                        start += len(block)
                        yield block
                        retries.note_progress()
                    reason, final = "the reply ended early", False
                except httpx.HTTPError as error:  # for a status, huggingface_hub has already tried again
                    reason, final = str(error).strip(), not isinstance(error, httpx.TransportError)
            if start < stop:
                retries.back_off(reason, start, final=final)

    def _request_range(self, url: str, start: int, stop: int) -> Iterator[bytes]:
        from huggingface_hub.utils import build_hf_headers, http_stream_backoff

        headers = build_hf_headers(library_name="flodl-deploy")
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET", url, headers=headers, timeout=self.stall / 2, retry_on_exceptions=()
        ) as reply:
            if reply.status_code in (401, 403):
                raise self._no_access(f"status {reply.status_code}")
            if not reply.is_success:
                cause = f"{url} answered {reply.status_code} {reply.reason_phrase}."
                fix = "Check the address and your access."
                raise refuse("download-denied", cause, fix, permanent=reply.is_client_error)
            offset = start if reply.status_code == 206 else 0  # a mirror may ignore the range
            for block in reply.iter_bytes():
                if wanted := block[max(start - offset, 0) : stop - offset]:
                    yield wanted
                offset += len(block)
                if offset > stop:
                    return

    def listing(self, revision: str) -> tuple[str, set[str]]:
        """The commit and its files' names."""
        from huggingface_hub import hf_api, utils

        with self.as_refusals(revision):
            utils.validate_repo_id(self.repository)
            reply = utils.http_backoff(
                "GET",
                f"{hf_api.api.endpoint}/api/models/{self.repository}/revision/{quote(revision, safe='')}",
                headers=utils.build_hf_headers(library_name="flodl-deploy"),
                timeout=min(ANSWER_WAIT, self.stall),
                retry_on_exceptions=(),
                retry_on_status_codes=429,
            )
            utils.hf_raise_for_status(reply)
            info = reply.json()
            return str(info["sha"]), {sibling["rfilename"] for sibling in info.get("siblings") or ()}

    def size_and_hash(self, commit: str, file: str) -> tuple[int, str]:
        """A file's size and hash: its SHA-256 in large-file storage, else git's. A mirror may give none."""
        import huggingface_hub

        with self.as_refusals():
            wait = min(ANSWER_WAIT, self.stall)
            facts = huggingface_hub.get_hf_file_metadata(
                self.url(commit, file), timeout=wait, retry_on_errors=True
            )
        etag = facts.etag or ""
        return int(facts.size or 0), etag if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag) else ""

    def read_bytes(self, commit: str, file: str, start: int, stop: int) -> bytes:
        return b"".join(self.read(commit, file, start, stop))

    def url(self, commit: str, file: str) -> str:
        import huggingface_hub

        return huggingface_hub.hf_hub_url(self.repository, file, revision=commit)

    @contextlib.contextmanager
    def as_refusals(self, revision: str = "") -> Iterator[None]:
        """Turns the errors of huggingface_hub into refusals, and its notes on retries into progress lines."""
        from huggingface_hub import errors
        from huggingface_hub.utils import http_backoff

        retries = logging.getLogger(http_backoff.__module__)
        retries.setLevel(min(retries.getEffectiveLevel(), logging.WARNING))  # whatever HF_HUB_VERBOSITY says
        report = functools.partial(self._on_retry)  # a filter of its own, as these blocks nest
        retries.addFilter(report)
        try:
            yield
        except errors.GatedRepoError:
            raise self._no_access("it is gated") from None
        except errors.RevisionNotFoundError:
            cause = f"{self.name} has no revision {revision}."
            raise refuse("unknown-model", cause, "Correct pipeline.revision.", permanent=True) from None
        except Refusal:
            raise
        except Exception as error:  # the hub's client raises its HTTP library's own types
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                cause = (
                    f"The hub has no model {self.name} that you may read ({status or 'not a valid name'})."
                )
                fix = "Correct pipeline.model (owner/name, or ./folder). A private model needs HF_TOKEN."
                raise refuse("unknown-model", cause, fix, permanent=True) from None
            if isinstance(error, OSError) and error.errno and error.filename:
                raise
            cause = f"Cannot get {self.name} from the hub: {str(error).strip() or type(error).__name__}"
            fix = "Check the network and HF_ENDPOINT, or run `fdl-deploy fetch` while you are online."
            raise refuse("hub-unreachable", cause, fix) from None
        finally:
            retries.removeFilter(report)

    def _on_retry(self, record: logging.LogRecord) -> bool:
        """Pass on a note that huggingface_hub logs before it waits. It would wait as long as it is told."""
        text, longest = hide_url_secrets(record.getMessage()), max(LONGEST_WAIT, self.stall)
        asked = re.search(r"Waiting ([\d.]+)s", text)
        seconds = float(asked[1]) if asked else 0
        if seconds > longest:
            cause = f"The hub limits the rate of requests for {self.name}, and asks to wait {seconds:.0f} s."
            fix = f"Run again then, set HF_TOKEN, or raise deploy.stall_timeout: the limit is {longest:g} s."
            raise refuse("hub-unreachable", cause, fix)
        self.say(text + " That wait does not count against deploy.stall_timeout." * (seconds > self.stall))
        return False

    def _no_access(self, why: str) -> Refusal:
        fix = "Accept the model's terms on its page, and set HF_TOKEN to a token of that account."
        return refuse("model-gated", f"The hub denies access to {self.name}: {why}.", fix, permanent=True)


def endpoint() -> str:
    """The hub or its mirror, as hosts are told it."""
    from huggingface_hub import hf_api

    return without_login(hf_api.api.endpoint)


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
