"""What the lines of a requirements.txt ask for on one kind of host."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from flodl_modules.module_utils.base.diffs import MASK
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.script.requirements import CONSTRAINT, LOCKED, bad_requirement

from .direct import Direct

VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")  # as pip expands it
_OPTION = re.compile(r"(--[\w-]{0,40}|-.?)[\s=]*(.*)")
_HASH = re.compile(r"\s--hash[\s=]+(\S*)")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_SHORT = {"-i": "--index-url", "-f": "--find-links"}
_URL_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")
_IMPLIED = ("--prefer-binary", "--only-binary", "--require-hashes", "--use-feature")  # we take only wheels
_PYTORCH = re.compile(r"https://download\.pytorch\.org/whl(?:/(?!nightly|test)([\w.]+)(?:/.*)?)?/?")
_PYPI = re.compile(r"https://pypi\.(python\.)?org/simple/?")
# A pin of what PyPI's torch brings, as a lock or `pip freeze` has it. Another build brings its own.
OF_PYPIS_TORCH = re.compile(
    r"(nvidia-(cu(?!tlass|dnn-frontend)|nccl|nvjitlink|nvshmem|nvtx)[\w-]*|cuda-(toolkit|bindings|pathfinder)"
    r"|triton)(\[.*])?==.*"
)
_OWN_WAY = (
    "Put a wheel of it in deploy.wheels or on an index, or use an environment of yours with deploy.python."
)


@dataclass
class Wanted:
    requirements: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    hashes: dict[str, set[str]] = field(default_factory=dict)  # by package
    options: set[str] = field(default_factory=set)  # pip's, which say where to look
    builds: list[str] = field(default_factory=list)  # those whose index at PyTorch is named
    direct: set[Direct] = field(default_factory=set)

    @classmethod
    def of(cls, lines: Iterable[str], markers: Mapping[str, str], secrets: Collection[str] = ()) -> Wanted:
        """`secrets` are the variables that a URL may hold."""
        wanted = cls()
        for line in (line for line in lines if not line.startswith(LOCKED)):
            if line.startswith(CONSTRAINT):
                wanted._add(line.removeprefix(CONSTRAINT), markers, wanted.constraints)
            elif direct := Direct.parse(line):
                wanted._add_direct(direct, markers, secrets)
            elif option := _OPTION.fullmatch(line):
                wanted._add_option(_SHORT.get(option[1], option[1]), option[2].strip("\"' "), secrets)
            else:
                wanted._add(line, markers, wanted.requirements)
        return wanted

    def _add(self, line: str, markers: Mapping[str, str], kind: list[Requirement]) -> None:
        hashes = _HASH.findall(line)
        if need := parse_requirement(line, markers):
            if not all(map(_DIGEST.fullmatch, hashes)):
                raise bad_requirement(f"a hash of {need.name} is malformed", "Write --hash=sha256:HEX.")
            kind.append(need)
            if hashes:
                self.hashes.setdefault(need.name, set()).update(hashes)

    def _add_direct(self, direct: Direct, markers: Mapping[str, str], secrets: Collection[str]) -> None:
        if not direct.marker or parse_requirement(f"it; {direct.marker}", markers):
            _require_no_secret("a package", direct.url, secrets)
            if direct.name.lower() == "torch" or direct.file.startswith("torch-"):
                raise bad_requirement("they give torch by its URL", "Pin it as in torch==2.13.0+cu126.")
            self.direct.add(replace(direct, marker=""))

    def _add_option(self, name: str, value: str, secrets: Collection[str]) -> None:
        if name in _URL_OPTIONS:
            self._add_source(name, value, secrets)
        elif name in ("--pre", "--no-index") and not value:
            self.options.add(name)
        elif name == "--trusted-host" and re.fullmatch(r"[\w.:\[\]-]+", value):
            self.options.add(f"{name}={value}")
        elif name in ("-e", "--editable"):
            raise _no_package(value)
        elif name not in _IMPLIED:
            raise bad_requirement(f"they have the option {name!r}, which a deploy cannot follow", _OWN_WAY)

    def _add_source(self, name: str, url: str, secrets: Collection[str]) -> None:
        _require_no_secret(name, url, secrets)
        if not (re.fullmatch(r"https?://\S+", url) or VARIABLE.fullmatch(url)):
            fix = "Give one http:// or https:// URL, or name a folder of wheels in deploy.wheels."
            raise bad_requirement(f"{name} has no URL", fix)
        if pytorch := _PYTORCH.fullmatch(url):  # the index of the host's own build is asked in any case
            self.builds += filter(None, [pytorch[1]])
        elif not _PYPI.fullmatch(url):  # for which the user's pip may have a mirror
            self.options.add(f"{name}={url}")


def _require_no_secret(name: str, url: str, secrets: Collection[str]) -> None:
    if MASK in url:
        fix = "Write it as ${NAME}, and list NAME in deploy.secrets."
        raise bad_requirement(f"the URL of {name} holds a password", fix)
    # Any other would let a file on a host read the control node's environment.
    if unknown := [variable for variable in VARIABLE.findall(url) if variable not in secrets]:
        raise bad_requirement(f"the URL of {name} holds ${{{unknown[0]}}}", "List it in deploy.secrets.")


def parse_requirement(line: str, markers: Mapping[str, str]) -> Requirement | None:
    """One requirement without its hashes, or None where its marker is for other hosts."""
    with contextlib.suppress(ValueError, LookupError):
        need = Requirement(_HASH.sub("", line).strip())
        if need.marker and not need.marker.evaluate({**markers, "extra": ""}):
            return None
        if not (need.url or need.name.endswith((".whl", ".tar.gz", ".zip"))):
            need.marker, need.name = None, canonicalize_name(need.name)
            return need
    raise _no_package(line)


def _no_package(line: str) -> Refusal:
    shown = line.partition("://")[0][:100]  # a URL may hold a password
    why = f"{shown!r} does not name a package on an index, at a URL, or in a folder that the hosts have"
    return bad_requirement(why, _OWN_WAY)
