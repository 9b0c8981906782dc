"""Gathers wheels for another platform with pip, so that the user's pip configuration applies.

uv ignores that configuration. pip is handed the target's markers, which it has no option for, and its result
is checked against them. Hosts have no pip, and install with uv.
"""

from __future__ import annotations

import contextlib
import email
import hashlib
import json
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from flodl_modules.module_utils.base import commands
from flodl_modules.module_utils.base.diffs import hide_url_secrets
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.progress import Meter, Say
from flodl_modules.module_utils.script.requirements import bad_requirement

from .target import Target

PYTORCH_INDEX = "https://download.pytorch.org/whl/"
COMPANIONS = ("torchaudio", "torchvision")  # each is compiled against one build of torch
ROUNDS = 6
UNPACK_WAIT = 300.0  # pip says nothing while it unpacks a wheel
# pip judges markers by the machine that it runs on, so for a Mac it would look for torch's Linux libraries.
_PIP_WITH_MARKERS = """
import contextlib, json, runpy, sys
theirs = json.loads(sys.argv.pop(1))
with contextlib.suppress(ImportError, AttributeError):
    from pip._vendor.packaging import markers
    environment = {**markers.default_environment(), **theirs}
    markers.default_environment = environment.copy
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


class Unavailable(Refusal):
    """No source has a wheel that is asked for."""


@dataclass(frozen=True)
class WheelDownloader:
    target: Target
    only_from: Path | None  # deploy.wheels
    stall: float
    say: Say
    at_hand: Sequence[Path] = ()  # other wheelhouses' wheels, which pip need not download again
    options: Sequence[str] = ()  # lines of a requirements.txt that say where to look
    constraints: Sequence[str] = ()
    given: Sequence[Path] = ()  # wheels that take the place of an index's

    def gather(self, folder: Path, requirements: Sequence[str], torch: str | None) -> None:
        """Fill `folder` with the requirements and all that they need on the target."""
        # The torch that is here also serves any package that asks for one, or pip would fetch its own.
        extra = [*self._torch(folder, torch, requirements), f"--find-links={folder}", torch] if torch else []
        # A pip that does not take the target's markers leaves wheels out, so we judge them again.
        asked: list[str] = []
        for _ in range(ROUNDS):
            missing = sorted(set(lacking(folder, [*requirements, *filter(None, [torch])], self.target)))
            if not missing:
                return
            asked += missing
            self._pip(folder, [*extra, *map(str, self.given), *asked])
        raise _unavailable(f"pip did not supply {', '.join(missing)} for {self.target}.", "")

    def gather_libraries(self, folder: Path, torch: str) -> None:
        """Fill `folder` with torch and the wheels of NVIDIA's libraries that it needs on the target."""
        extra, needs = self._torch(folder, torch), []
        for need in _requires(next(folder.glob("torch-*.whl"))):
            applies = need.marker is None or need.marker.evaluate({**self.target.markers(), "extra": ""})
            if applies and need.name.startswith(("nvidia", "cuda-toolkit")):
                need.marker = None
                needs.append(str(need))
        if needs:
            self._pip(folder, [*extra, *needs])

    def _torch(self, folder: Path, torch: str, others: Sequence[str] = ()) -> list[str]:
        """Download torch alone. Returns the pip options under which its own requirements are found."""
        build = torch.partition("+")[2]
        try:
            self._pip(folder, ["--no-deps", torch])
        except Unavailable:
            if self.only_from or not build:
                raise
            replace(self, options=())._pip(
                folder, ["--no-deps", f"--index-url={PYTORCH_INDEX}{build}", torch]
            )
            return (
                [f"--extra-index-url={PYTORCH_INDEX}{build}"] if build != "cpu" or companions(others) else []
            )
        return []

    def _pip(self, folder: Path, arguments: Sequence[str]) -> None:
        """Run `pip download` into `folder`. It reuses each wheel at hand whose hash is the index's."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            pool = Path(scratch)
            for wheel in (*folder.glob("*.whl"), *self.at_hand):
                with contextlib.suppress(OSError):
                    os.link(wheel, pool / wheel.name)
            spare = {wheel.name for wheel in pool.iterdir()}
            progress = _Progress(self.say)

            def on_line(line: str) -> None:
                spare.difference_update(re.findall(r"[^\s/]+\.whl", unquote(line)))
                progress.on_line(line)

            download = ["download", f"--dest={pool}", *self.target.pip_arguments(), *arguments]
            download += self._files(pool, arguments)
            run_pip(download, pool, self.target, self.only_from, self.stall, on_line)
            for wheel in pool.glob("*.whl"):
                if wheel.name not in spare:
                    wheel.replace(folder / wheel.name)

    def _files(self, pool: Path, arguments: Sequence[str]) -> list[str]:
        """In a file, pip fills in a URL's variables itself. There --index-url drops every earlier index."""
        options = sorted(self.options, key=lambda one: not one.startswith("--index-url"))
        options += [one for one in arguments if options and one.startswith("--extra-index-url")]
        files = {
            kind: lines
            for kind, lines in (("requirement", options), ("constraint", self.constraints))
            if lines
        }
        for kind, lines in files.items():
            (pool / kind).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return [f"--{kind}={pool / kind}" for kind in files]


def require_hashes(folder: Path, hashes: Mapping[str, Sequence[str]]) -> None:
    """Refuses a wheel that has none of the hashes which its requirement lists."""
    listed = {canonicalize_name(Requirement(need).name): known for need, known in hashes.items()}

    def has(wheel: Path, known: Sequence[str], kind: str) -> bool:
        with wheel.open("rb") as stream:
            return f"{kind}:{hashlib.file_digest(stream, kind).hexdigest()}" in known

    for wheel in folder.glob("*.whl"):
        known = listed.get(parse_wheel_filename(wheel.name)[0], ())
        if known and not any(has(wheel, known, kind) for kind in {one.partition(":")[0] for one in known}):
            fix = "Make the hashes for this platform too. If they are, the index has served another file."
            raise bad_requirement(f"{wheel.name} has none of the hashes that they list", fix)


def install_tool(folder: Path, requirement: str, only_from: Path | None, stall: float, say: Say) -> None:
    """Unpack one wheel for this machine into `folder`, outside any environment."""
    arguments = ["install", "--no-deps", "--no-compile", "--no-user", "--only-binary=:all:"]
    arguments += [f"--target={folder}", requirement]
    patience = max(stall, UNPACK_WAIT)
    run_pip(arguments, folder, None, only_from, patience, _Progress(say).on_line)


def companions(requirements: Iterable[str]) -> list[str]:
    """The packages among these that are compiled against one build of torch."""
    return sorted({Requirement(text).name for text in requirements} & set(COMPANIONS))


def require_packages(folder: Path, requirements: Iterable[str], target: Target) -> None:
    """Refuses a folder that has no wheel at all of one of these. pip judges versions and platforms."""
    present = {canonicalize_name(file.name.partition("-")[0]) for file in folder.glob("*.whl")}
    for text in requirements:
        if canonicalize_name(Requirement(text).name) not in present:
            raise _unavailable(f"No wheel of {text} for {target} in {folder}.", "")


def lacking(folder: Path, requirements: Iterable[str], target: Target) -> Iterator[str]:
    """The requirements, direct or not, that the wheels in `folder` leave unmet on the target."""
    wheels = [(*parse_wheel_filename(file.name)[:2], file) for file in sorted(folder.glob("*.whl"))]
    queue, seen = [Requirement(text) for text in requirements], set()
    while queue:
        wanted = queue.pop()
        wanted.marker = None
        if str(wanted) in seen:
            continue
        seen.add(str(wanted))
        fitting = [
            (version, file)
            for name, version, file in wheels
            if name == canonicalize_name(wanted.name) and wanted.specifier.contains(version, prereleases=True)
        ]
        if not fitting:
            yield str(wanted)
            continue
        environments = [{**target.markers(), "extra": extra} for extra in ("", *wanted.extras)]
        for need in _requires(max(fitting)[1]):
            if need.marker is None or any(map(need.marker.evaluate, environments)):
                queue.append(need)


def _requires(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = email.message_from_bytes(archive.read(name))
    return [Requirement(text) for text in metadata.get_all("Requires-Dist", [])]


def run_pip(
    arguments: Sequence[str],
    scratch: Path,
    host: Target | None,
    only_from: Path | None,
    stall: float,
    on_line: Say,
) -> None:
    """Run pip for that host's platform, or else for this machine."""
    target = host or "the control node"
    pip = ["-P", "-c", _PIP_WITH_MARKERS, json.dumps(host.markers())] if host else ["-m", "pip"]
    env = {**os.environ, "TMPDIR": str(scratch), "PIP_QUIET": "0"}  # we read what it says
    command = [sys.executable, *pip, *arguments, "--disable-pip-version-check", "--no-input"]
    command += ["--progress-bar=raw", "--retries=2", f"--timeout={min(stall / 4, 30):g}"]
    if only_from:
        env["PIP_CONFIG_FILE"] = os.devnull
        command += ["--isolated", "--no-index", f"--find-links={only_from}"]
    ended = commands.run(command, stall=stall, env=env, on_line=on_line)
    if ended.ok:
        return
    said = hide_url_secrets(ended.output)  # before the cut, which may split a URL
    log = "\n".join(line for line in said.splitlines() if "is ignored" not in line)[-1500:]
    if "No space left" in log:
        cause = f"The control node's disk filled up at {scratch}."
        raise refuse("disk-full", cause, "Free some space there, or move FLODL_HOME.", log=log)
    source = only_from or "pip's indexes"
    if wanted := re.search(r"No matching distribution found for (\S+)", log):
        raise _unavailable(f"No wheel of {wanted[1]} for {target} in {source}.", log)
    if absent := re.search(r"no matching distributions available.*((?:\n +\S+$)+)", log, re.MULTILINE):
        raise _unavailable(f"No wheel of {', '.join(absent[1].split())} for {target} in {source}.", "")
    if "ResolutionImpossible" in log:
        needs = re.findall(r"^ +(\S.* (?:depends on|requested) .*)", log, re.MULTILINE)
        raise _unavailable(f"No wheels for {target} in {source} meet all the requirements.", "\n".join(needs))
    raise refuse("download-failed", f"pip could not gather wheels for {target}.", "See its log.", log=log)


def _unavailable(cause: str, log: str) -> Unavailable:
    fix = (
        "Check the network and `pip config list`, run `fdl-deploy fetch` while online, or fill deploy.wheels."
    )
    return Unavailable(refuse("no-wheel", cause, fix).findings, log=log)


class _Progress:
    """Turns pip's raw progress lines for large wheels into ours."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._name = ""
        self._meter: Meter | None = None
        self._done = 0

    def on_line(self, line: str) -> None:
        if started := re.match(r"\s*Downloading (?:\S*/)?([^-/]+)-", line):
            self._name, self._meter, self._done = started[1], None, 0
        elif (step := re.match(r"Progress (\d+) of (\d+)", line)) and int(step[2]) > 30_000_000:
            self._meter = self._meter or Meter(self._say, f"downloading {self._name}", int(step[2]))
            self._meter.advance(int(step[1]) - self._done)
            self._done = int(step[1])
