"""What to build, and where each part of a build lies."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from ..base.diffs import SECRET_NAME, hide_url_secrets
from ..base.files import digest
from ..base.findings import refuse
from ..base.remote import Remote

DEFAULT_BUILD = "cargo build --release"
_GIT = ("git+https", "git+ssh", "git+file")
_FOR_THE_JOB = re.compile(r"(NCCL|GLOO|TP|OMP|FLODL)_|\w+_VISIBLE_DEVICES$|RUST_(LOG|BACKTRACE)$")
_FORMS = (
    "Write file:///path, rsync://[user@]host[:port]/path, or git+https://, git+ssh:// or git+file:// URL#ref."
)


@dataclass(frozen=True)
class Source:
    """floDl's `join.source`."""

    from_: str
    cwd: str | None = None
    build: str = DEFAULT_BUILD
    bin: str | None = None


@dataclass(frozen=True)
class Origin:
    place: str  # as git or rsync takes it
    ref: str | None = None  # None: not git
    remote: Remote | None = None  # None: not over ssh

    @classmethod
    def parse(cls, url: str) -> Origin:
        scheme, _, rest = url.partition("://")
        place, _, ref = rest.rpartition("#")
        try:
            if not url.isprintable():
                raise ValueError
            if scheme in _GIT and place and re.fullmatch(r"[^-+^\s:*][^\s:*]*", ref) and place[0] != "-":
                return cls(f"{scheme[4:]}://{place}", ref, Remote.of_url(url))
            if scheme == "rsync":
                remote = Remote.parse(rest)
                return cls(remote.spec, None, remote)
            if scheme == "file" and rest.startswith("/"):
                return cls(rest)
        except ValueError:
            pass
        raise refuse("bad-source", f"{hide_url_secrets(url)!r} is not a source.", _FORMS, permanent=True)


@dataclass(frozen=True)
class Folder:
    """The layout of a host's source/ or script/ folder."""

    root: Path

    @property
    def fetched(self) -> Path:
        """Holds an exact copy of the origin."""
        return self.root / "fetched"

    @property
    def work(self) -> Path:
        """Where the build command runs. No program needs it to start, so it can be emptied between builds."""
        return self.root / "work"

    @property
    def run(self) -> Path:
        """Where the program runs. Only a good build changes it, and what the program wrote stays."""
        return self.root / "run"

    @property
    def kept(self) -> Path:
        """One folder for each good binary."""
        return self.root / "kept"

    @property
    def saved(self) -> Path:
        """Gets each file that is in the way and is not as we wrote it."""
        return self.root.with_name("saved")

    @property
    def log(self) -> Path:
        return self.root / "build.log"

    def record(self, name: str) -> Path:
        return self.root / "records" / f"{name}.json"


@dataclass(frozen=True)
class Order:
    """All the inputs of one fetch and build."""

    folder: Folder
    source: Source
    origin: Origin
    libtorch_env: Mapping[str, str]
    libtorch_identity: str
    ssh_options: Sequence[str]
    env: Mapping[str, str]
    stall: float
    yaml_zip: bytes | None
    env_is_declared: bool = True  # not for an agent, whose own environment has the file's `env` mixed in

    @property
    def env_digest(self) -> str:
        """Of the declared variables that may change what a build makes."""
        names = (name for name in self.env if not (_FOR_THE_JOB.match(name) or SECRET_NAME.search(name)))
        return digest({name: self.env[name] for name in names})

    def fetch_env(self) -> dict[str, str]:
        env = {**os.environ, **self.env}
        cargo = os.path.expanduser("~/.cargo/bin")
        return {**env, "PATH": f"{cargo}:{env.get('PATH') or os.defpath}"}

    def build_env(self) -> dict[str, str]:
        return {**self.fetch_env(), **self.libtorch_env}
