"""Describes and downloads a Hugging Face model at one commit. Once described, it opens offline.

`huggingface_hub` makes each request, and this joins them into downloads. Its `hf_hub_download` reads no
range, drops a partial file when a run ends and takes no stall limit. Its header reader gives no offsets, and
its `model_info` does not wait out a 429.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from flodl_modules.module_utils.base.download import ATTEMPTS, LONGEST_WAIT, download
from flodl_modules.module_utils.base.files import digest, locked, remove, sha256_file, write_json
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.layout import FORMAT, path_name, read_stored
from flodl_modules.module_utils.base.progress import Meter, Say
from flodl_modules.module_utils.model.tensors import EMBED

from ...records import CACHE_LOCK_WAIT
from .gguf.files import tagged
from .model import (
    ADAPTER,
    ADAPTER_CONFIG,
    Model,
    Tensor,
    WeightFile,
    for_controller,
    read_object,
    read_tensors,
    weight_files,
)

T = TypeVar("T")
ANSWER_WAIT = 20.0
DESCRIPTION = "flodl-model.json"


@dataclass(frozen=True)
class Hub:
    name: str  # owner/name, and for a GGUF model a colon and its tag
    cache: Path
    stall: float
    say: Say = lambda text: None  # told when the hub makes us wait

    @property
    def repository(self) -> str:
        return self.name.partition(":")[0]

    @property
    def root(self) -> Path:
        return self.cache / "models" / path_name(self.name.replace("/", "--"))

    def open(
        self,
        revision: str | None,
        commit: str | None = None,
        scratch: Path | None = None,
        deployed: Mapping[str, str] | None = None,
    ) -> Model:
        """A branch or tag keeps the commit that it first named here, unless `commit` says otherwise.

        With `scratch`, a model that the cache does not know is described there, and the cache stays as it is.
        `deployed` has the hashes of the small files that the cluster runs with, at `commit`.
        """
        pin = self.root / "pins" / f"{path_name(revision or 'main')}.json"
        commit = commit or (read_stored(pin) or {}).get("commit")
        if commit and not scratch:
            self._add_hashes(commit, deployed or {})
        model = self._stored(commit) if commit else None
        if model is None and scratch:
            return replace(self, cache=scratch).open(revision, commit)
        if model is None:
            model = self._describe(commit or revision or "main")
            write_json(pin, {"format": FORMAT, "commit": model.commit})
        return model

    def check_access(self, model: Model, file: str) -> None:
        self._read(str(model.commit), file, 0, 1)

    def url_for_hosts(self, model: Model, file: str) -> str:
        return without_login(self._url(str(model.commit), file))

    def authorization(self, model: Model, file: str) -> str | None:
        """The header with which a host can read a file. The token stays here if the file is open to all."""
        import huggingface_hub

        url = self._url(str(model.commit), file)
        if (parts := urlsplit(url)).username:  # of a mirror
            login = unquote(f"{parts.username}:{parts.password or ''}")
            return f"Basic {base64.b64encode(login.encode()).decode()}"
        token = huggingface_hub.get_token()
        if token:
            with contextlib.suppress(Refusal), self._as_refusals():
                huggingface_hub.get_hf_file_metadata(url, token=False, timeout=min(ANSWER_WAIT, self.stall))
                return None
        return f"Bearer {token}" if token else None

    def read(self, commit: str, file: str, start: int, stop: int) -> Iterator[bytes]:
        """A range of a file, across dropped connections.

        hf_hub_download would not do: it reads no range, and drops a partial file when a run ends.
        """
        from huggingface_hub.utils import httpx

        url, failures, active = self._url(commit, file), 0, time.monotonic()
        while start < stop:
            with self._as_refusals():
                try:
                    for block in self._request_range(url, start, stop):
                        start += len(block)
                        yield block
                        failures, active = 0, time.monotonic()
                    reason, final = "the reply ended early", False
                except httpx.HTTPError as error:  # for a status, huggingface_hub has already tried again
                    reason, final = str(error).strip(), not isinstance(error, httpx.TransportError)
            if start < stop:
                failures += 1
                if final or failures >= ATTEMPTS or time.monotonic() - active >= self.stall:
                    cause = f"The download of {url} stopped at byte {start}: {reason}."
                    fix = "Check the network or proxy and run again; the download resumes."
                    raise refuse("download-failed", cause, fix)
                time.sleep(0.25 * 2**failures)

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

    def download(self, model: Model, files: Sequence[str], say: Say) -> None:
        with locked(self.root / "lock", CACHE_LOCK_WAIT):
            for name in files:
                if not model.is_here(name):
                    file = model.files[name]
                    meter = Meter(say, f"downloading {name} of {model.name}", file.size)
                    self._download(str(model.commit), name, file.size, file.sha256, meter)

    def mend(self, model: Model, name: str, say: Say) -> None:
        """Download a damaged file over itself, which takes no room and disturbs no other reader."""
        size = model.files[name].size
        meter = Meter(say, f"downloading {name} again, as the cache's copy is damaged", size)
        with (model.folder / name).open("r+b") as stream:
            for block in self.read(str(model.commit), name, 0, size):
                meter.advance(stream.write(block))

    def forget(self, model: Model) -> None:
        """Drop the model's description, so that the next run asks the hub again."""
        remove(model.folder / DESCRIPTION)

    def _add_hashes(self, commit: str, deployed: Mapping[str, str]) -> None:
        """Add the small files' hashes to an older release's description: the hub's, else as deployed."""
        folder = self.root / commit
        record = read_stored(folder / DESCRIPTION)
        if record is None or "hashes" in record:
            return
        try:
            self._describe(commit)
        except Refusal:
            if all((folder / name).is_file() for name in record["small"]):
                hashes = {name: deployed.get(name) or sha256_file(folder / name) for name in record["small"]}
                write_json(folder / DESCRIPTION, with_digest({**record, "hashes": hashes}))

    def _stored(self, commit: str) -> Model | None:
        record = read_stored(self.root / commit / DESCRIPTION)
        if record is None or not is_intact(record, self.root / commit):
            return None
        if not record.get("whole_tokenizer") and _reads_further_files(self.root / commit):
            return None
        if not record.get("whole_tokenizer") and EMBED not in record["tensors"]:  # it may be for embeddings
            return None
        files = {name: WeightFile(**file) for name, file in record["files"].items()}
        return Model(self.name, commit, self.root / commit, files, tensors_in(record))

    def _describe(self, revision: str) -> Model:
        """Download the small files, read the weight files' headers, and store that as the description."""
        commit, present = self._listing(revision)
        folder = self.root / path_name(commit)

        @functools.cache
        def small_file(name: str) -> Path:
            path, (size, etag) = folder / name, self._size_and_hash(commit, name)
            if path.is_file() and _matches(path, etag):
                return path
            remove(path)
            self._download(commit, name, size, None)
            if not _matches(path, etag):
                remove(path)
                raise corrupt_download(self.name, name)
            return path

        with locked(self.root / "lock", CACHE_LOCK_WAIT):
            files, tensors, tag = {}, {}, self.name.partition(":")[2]
            names = (
                tagged(self.repository, tag, present) if tag else weight_files(self.name, present, small_file)
            )
            for name, (size, etag) in zip(
                names, _each(functools.partial(self._size_and_hash, commit), names), strict=True
            ):
                files[name] = WeightFile(size, etag if len(etag) == 64 else sha256_file(small_file(name)))
            if tag:
                from .gguf.checkpoint import read_checkpoint  # it brings numpy, which others do not wait for

                sizes = {name: file.size for name, file in files.items()}
                checkpoint = read_checkpoint(sizes, functools.partial(self._read, commit))
                tensors, small = (
                    checkpoint.tensors,
                    {name: folder / name for name in checkpoint.write(folder)},
                )
            else:
                for some in _each(
                    lambda name: read_tensors(
                        name, files[name].size, functools.partial(self._read, commit, name)
                    ),
                    names,
                ):
                    tensors.update(some)
                wanted = for_controller(present) + [ADAPTER_CONFIG] * (ADAPTER in files)
                small = {name: small_file(name) for name in wanted}
            record = {
                "format": FORMAT,
                "small": list(small),
                "hashes": {name: sha256_file(path) for name, path in small.items()},
                "whole_tokenizer": True,
                "files": {name: asdict(file) for name, file in files.items()},
                "tensors": {name: vars(tensor) for name, tensor in tensors.items()},
            }
            write_json(folder / DESCRIPTION, with_digest(record))
        return Model(self.name, commit, folder, files, tensors)

    def _listing(self, revision: str) -> tuple[str, set[str]]:
        """The commit and its files' names. huggingface_hub's own model_info does not wait out a 429."""
        from huggingface_hub import hf_api, utils

        with self._as_refusals(revision):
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

    def _size_and_hash(self, commit: str, file: str) -> tuple[int, str]:
        """A file's size and hash: its SHA-256 in large-file storage, else git's. A mirror may give none."""
        import huggingface_hub

        with self._as_refusals():
            wait = min(ANSWER_WAIT, self.stall)
            facts = huggingface_hub.get_hf_file_metadata(
                self._url(commit, file), timeout=wait, retry_on_errors=True
            )
        etag = facts.etag or ""
        return int(facts.size or 0), etag if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag) else ""

    def _download(
        self, commit: str, file: str, size: int, sha256: str | None, meter: Meter | None = None
    ) -> None:
        with self._as_refusals():
            download(
                self._url(commit, file),
                self.root / path_name(commit) / file,
                size=size,
                sha256=sha256,
                read=functools.partial(self.read, commit, file),
                advance=meter.advance if meter else lambda size: None,
            )

    def _read(self, commit: str, file: str, start: int, stop: int) -> bytes:
        return b"".join(self.read(commit, file, start, stop))

    def _url(self, commit: str, file: str) -> str:
        import huggingface_hub

        return huggingface_hub.hf_hub_url(self.repository, file, revision=commit)

    @contextlib.contextmanager
    def _as_refusals(self, revision: str = "") -> Iterator[None]:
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
        text, longest = record.getMessage(), max(LONGEST_WAIT, self.stall)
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


def _each(ask: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
    """Several at once, as a large model has hundreds of files. The first goes alone, to meet any refusal."""
    yield from map(ask, names[:1])
    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(ask, names[1:])


def endpoint() -> str:
    """The hub or its mirror, as hosts are told it."""
    from huggingface_hub import hf_api

    return without_login(hf_api.api.endpoint)


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def corrupt_download(model: str, file: str) -> Refusal:
    cause = f"{file} of {model} did not arrive with the hash that the hub gives for it."
    return refuse("download-corrupt", cause, "Check the proxy or mirror in between, then run again.")


def _matches(file: Path, etag: str) -> bool:
    if len(etag) == 40:
        data = file.read_bytes()
        return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest() == etag
    return not etag or sha256_file(file) == etag


def tensors_in(record: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: Tensor(**{**at, "shape": tuple(at["shape"])}) for name, at in record["tensors"].items()}


def with_digest(record: Mapping[str, Any]) -> dict[str, Any]:
    """The description with a digest of itself. It says where each tensor lies, so damage must show."""
    return {**record, "digest": digest({key: value for key, value in record.items() if key != "digest"})}


def is_intact(record: Mapping[str, Any], folder: Path) -> bool:
    if "hashes" not in record:  # an older release wrote it, and this run may not add them
        return all((folder / name).is_file() for name in record["small"])
    files = ((folder / name, sha256) for name, sha256 in record["hashes"].items())
    return record == with_digest(record) and all(
        file.is_file() and sha256_file(file) == one for file, one in files
    )


def _reads_further_files(folder: Path) -> bool:
    """Whether AutoTokenizer looks for files that the first release did not download."""
    path = folder / "tokenizer_config.json"
    settings = read_object(path) if path.is_file() else {}
    return "added_tokens_decoder" not in settings or "fast_tokenizer_files" in settings
