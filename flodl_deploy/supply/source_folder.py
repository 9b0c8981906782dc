"""Chooses the files of a source folder on the control node, and packs them for the hosts.

git lists them, as only git knows all its rules: nested files, the user's own, and tracked files that match
one.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import tempfile
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import Refusal, gb, refuse
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.owned import FOLDER, Listing
from flodl_modules.module_utils.script.archive import INDEX
from flodl_modules.module_utils.script.record import script_file

from ..config import Cluster, Host
from ..config.layers import local_path
from ..records import control_home

MOST_BYTES, MOST_FILES, LARGEST_NAMED = 500_000_000, 20_000, 5
GIT_WAIT = 120.0
_NO_SOURCE = re.compile(r"\.git|__pycache__|\.flodl(-.*)?")
_MARKS = ("pyvenv.cfg", "conda-meta")  # of a Python environment
_SECRET_FOLDERS = (".ssh", ".aws", ".gnupg", ".kube")
_SECRETS = (
    ".env",
    ".env.*",
    "*.env",
    ".envrc",
    ".netrc",
    ".pypirc",
    ".npmrc",
    ".git-credentials",
    ".vault*pass*",
)
_TEMPLATES = (".example", ".sample", ".template")
# In PEM, or as the value of a cloud's key file. Code that only mentions the heading does not match.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(\r?\n|\\n)([\w+/]{40}|Proc-Type)")
_KEY_BYTES = 32 << 10  # a larger file is no key


@dataclass
class SourceFolder:
    """What is sent of a folder, by relative path, and what stays behind though git does not ignore it."""

    root: Path
    sizes: dict[str, int] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    outward: list[str] = field(default_factory=list)  # links that lead out of it

    @property
    def notes(self) -> list[str]:
        reasons = {"may hold secrets": self.secrets, "are links that lead out of the folder": self.outward}
        return [f"not sent, as they {why}: {some(names)}" for why, names in reasons.items() if names]

    def pack(self, archive: zipfile.ZipFile, without: Collection[str] = ()) -> Listing:
        """Add each file's content, unless its SHA-256 is in `without`. Returns the folder's listing."""
        listing, known = {name: f"link {target}" for name, target in self.links.items()}, set(without)
        for name in self.sizes:
            with open(os.open(self.root / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
                data, mode = stream.read(), os.fstat(stream.fileno()).st_mode
            sha256 = hashlib.sha256(data).hexdigest()
            listing[name] = f"{'program' if mode & stat.S_IXUSR else 'file'} {sha256}"
            if sha256 not in known:
                known.add(sha256)
                archive.writestr(zipfile.ZipInfo(sha256), data, zipfile.ZIP_DEFLATED, 1)
        return listing | {str(up): FOLDER for name in listing for up in PurePosixPath(name).parents[:-1]}


def write_archive(
    stream: IO[bytes], folder: SourceFolder | None, without: Collection[str] = (), **index: Any
) -> Listing | None:
    """The same files give the same bytes, so an upload that was cut off resumes."""
    with zipfile.ZipFile(stream, "w") as archive:
        listing = folder.pack(archive, without) if folder else None
        archive.writestr(zipfile.ZipInfo(INDEX), json.dumps({"format": FORMAT, "listing": listing, **index}))
    return listing


def folder_of(cluster: Cluster, host: Host) -> Path | None:
    """The host's source, if that is a folder on the control node."""
    source = host.join and host.join.source
    if not (source and source.is_local):
        return None
    keys = (f"deploy.hosts.{host.name}.join.source.from", "join.source.from")
    place = next((cluster.places[key] for key in keys if key in cluster.places), f"{cluster.path}:1")
    return local_path(source.from_, Path(place.rpartition(":")[0]))


def choose_files(cluster: Cluster, host: Host) -> SourceFolder:
    """Refuses a folder that is too large, or whose script would stay behind."""
    root = folder_of(cluster, host)
    assert root and host.join and host.join.source
    tokens = [Path(one.value) for one in cluster.tokens if one.kind == "file"]
    folder, source = select(root, [*cluster.files, *tokens, control_home(cluster)]), host.join.source
    if source.bin and (script := script_file(folder.root / (source.cwd or "."), source.bin)).is_file():
        name = os.path.relpath(script.resolve(), folder.root)
        if name not in folder.sizes and "build" not in host.join.given["source"]:
            cause = f"source.bin is {source.bin}, which is not among the files that are sent from {root}."
            fix = "Keep it in that folder, and see `git check-ignore -v` for a rule that ignores it."
            raise refuse("artifact-missing", cause, fix, permanent=True)
    elif source.bin and "build" not in host.join.given["source"]:
        cause = f"source.bin is {source.bin}, and {script.parent} has no such script or module."
        raise refuse("artifact-missing", cause, "Give its path relative to cwd.", permanent=True)
    return folder


def select(root: Path, private: Collection[Path] = ()) -> SourceFolder:
    """`private` are files and folders of the cluster's own, which hold or may hold its token."""
    if not root.is_dir():
        cause = f"The source is {root}, and there is no such folder on this machine."
        fix = "Correct source.from, which starts at the cluster file's folder. For a host's folder, use file://."
        raise refuse("bad-source", cause, fix, permanent=True)
    folder, hidden = SourceFolder(root.resolve()), {path.resolve() for path in private}

    @functools.cache
    def is_source(path: Path) -> bool:
        """Whether the files in a folder may be sent."""
        if path != folder.root and (
            not is_source(path.parent)
            or path.is_symlink()
            or path in hidden
            or _NO_SOURCE.fullmatch(path.name)
            or any(os.path.lexists(path / mark) for mark in _MARKS)
        ):
            return False
        hidden.update(pulled := _pulled_into(path))
        return path == folder.root or path not in pulled

    for name in sorted(set(_not_ignored(folder.root))):
        path = folder.root / name
        if not (is_source(path.parent) and os.path.lexists(path)) or _NO_SOURCE.fullmatch(path.name):
            continue
        found = path.lstat()
        if stat.S_ISLNK(found.st_mode):
            target = Path(os.path.realpath(path))
            if target.is_relative_to(folder.root):
                folder.links[name] = os.path.relpath(target, path.parent)
            else:
                folder.outward.append(name)
        elif stat.S_ISREG(found.st_mode) and path not in hidden:
            if _is_secret(name, path, found.st_size):
                folder.secrets.append(name)
            else:
                folder.sizes[name] = found.st_size
        if len(folder.sizes) + len(folder.links) > 5 * MOST_FILES:  # enough to say where they are
            break
    _require_small(root, {**dict.fromkeys(folder.links, 0), **folder.sizes})
    return folder


def _pulled_into(folder: Path) -> set[Path]:
    """The folders that `pull` has filled there, such as HOST/run. All of it, if its ledger cannot be read."""
    if not os.path.lexists(records := folder / ".flodl-pull"):
        return set()
    try:
        lines = (records / "ledger.jsonl").read_bytes().splitlines()
    except OSError:
        return {folder}
    filled = set()
    for line in lines:
        with contextlib.suppress(ValueError, LookupError, TypeError):  # a crash has cut it short
            filled.add(folder.joinpath(*PurePosixPath(json.loads(line)["name"]).parts[:2]))
    return filled


def _is_secret(name: str, path: Path, size: int) -> bool:
    named = any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _SECRETS)
    if (named and path.suffix not in _TEMPLATES) or set(name.split("/")[:-1]) & set(_SECRET_FOLDERS):
        return True
    return size <= _KEY_BYTES and bool(_PRIVATE_KEY.search(path.read_bytes()))


def _require_small(root: Path, sizes: Mapping[str, int]) -> None:
    if (total := sum(sizes.values())) > MOST_BYTES:
        largest = sorted(sizes, key=lambda name: -sizes[name])[:LARGEST_NAMED]
        named = ", ".join(f"{name} ({gb(sizes[name])})" for name in largest)
        raise _too_large(
            f"{root} holds {gb(total)}, and the limit is {gb(MOST_BYTES)}. The largest: {named}."
        )
    if len(sizes) > MOST_FILES:
        tops = Counter(name.partition("/")[0] if "/" in name else "." for name in sizes)
        named = ", ".join(f"{top}/ ({count:,})" for top, count in tops.most_common(LARGEST_NAMED))
        raise _too_large(f"{root} holds over {MOST_FILES:,} files, which is the limit. Most are in {named}.")


def _too_large(cause: str) -> Refusal:
    fix = "List data and results in .gitignore, and `git rm --cached` any that are tracked."
    return refuse("source-too-large", f"The source {cause}", fix, permanent=True)


def _not_ignored(root: Path) -> Iterator[str]:
    """What git tracks or would add, submodules included. Outside a repository, .gitignore files count too."""
    in_repository = any(os.path.lexists(folder / ".git") for folder in (root, *root.parents))
    names = _list_files(root) if in_repository else []
    if not names:  # or a repository around it ignores the whole folder
        with tempfile.TemporaryDirectory(prefix="fdl-deploy-") as empty:
            _git(Path(empty), "init", "--quiet", "--bare", "--template=")
            names = _list_files(root, f"--git-dir={empty}", "--work-tree=.")
    for name in (name.rstrip("/") for name in names):
        if name != "." and not (root / name).is_symlink() and os.path.lexists(root / name / ".git"):
            yield from (f"{name}/{inner}" for inner in _not_ignored(root / name))
        else:
            yield name


def _list_files(root: Path, *options: str) -> list[str]:
    listed = _git(root, *options, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return [os.fsdecode(name) for name in listed.split(b"\0") if name]


def _git(folder: Path, *arguments: str) -> bytes:
    if not shutil.which("git"):
        cause = "git says which files of a source folder are ignored, and it is not on this machine's PATH."
        raise refuse("program-missing", cause, "Install git.", permanent=True)
    inside_a_hook = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in inside_a_hook}
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=GIT_WAIT)
    except subprocess.TimeoutExpired:
        cause = f"git has not listed the files of {folder} in {GIT_WAIT:g} s."
        raise refuse("stalled", cause, "List large or mounted folders in .gitignore.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise refuse("bad-source", f"git cannot list the files of {folder}.", "See its log.", log=said)
    return done.stdout
