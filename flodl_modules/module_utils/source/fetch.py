"""Keeps an exact copy of the origin on local disk, with rsync or git."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from ..base.files import digest, remove, write_json
from ..base.findings import Refusal, refuse
from ..base.layout import FORMAT, read_stored
from ..base.owned import (
    BY_NAME,
    Listing,
    fingerprint,
    is_folder,
    listing_in,
    listing_of,
    set_aside,
    take_back,
    under,
)
from ..base.remote import retry_dropped_login
from ..system.programs import install_fix
from .manifest import NAME
from .order import Folder, Order
from .shell import Shell, shown

EXCLUDED = ("target/", "/libtorch/", ".git/")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# git refuses to serve a local repository that another user owns. Naming it as the source is that trust.
_ANY_OWNER = "--upload-pack=git -c 'safe.directory=*' upload-pack"
_GIT_SETTINGS = ("gc.autoDetach=false", "core.autocrlf=false", "core.fsmonitor=false")


def tree_of(order: Order) -> Path:
    return order.folder.fetched / ("git" if order.origin.ref else "files")


def missing_program(name: str) -> Refusal:
    cause = f"The source needs {name}, which is not on PATH."
    return refuse("program-missing", cause, install_fix(name), permanent=True)


def require_fetchable(order: Order) -> None:
    for name in ("git" if order.origin.ref else "rsync", *["ssh"] * bool(order.origin.remote)):
        if not shutil.which(name, path=order.fetch_env()["PATH"]):
            raise missing_program(name)
    _require_apart(order)


def require_origin(order: Order, shell: Shell) -> Path | None:
    """Refuses an origin as a fetch would, and fetches nothing. Returns it where it is a folder.

    One over ssh is not asked, since a host has no key for it before its first deploy.
    """
    origin = order.origin
    if origin.remote:
        return None
    if origin.ref:
        if shutil.which("git", path=order.fetch_env()["PATH"]):  # else an earlier role has yet to install it
            pinned = _COMMIT.fullmatch(origin.ref)  # which only a fetch can look up
            _list_refs(order, shell, "HEAD") if pinned else remote_commit(order, shell)
        return None
    _require_apart(order)
    try:
        os.listdir(os.path.join(origin.place, "."))
    except OSError as error:
        raise _failure(order, [f"{origin.place}: {error.strerror}"]) from None
    return Path(origin.place)


def require_cwd(tree: Path, cwd: str) -> Path:
    if cwd.split("/")[0] in ("", "..") or not (tree / cwd).is_dir():
        cause = f"cwd is {cwd}, and the fetched tree has no such folder."
        raise refuse("cwd-missing", cause, "Give a folder relative to the tree's root.", permanent=True)
    return tree / cwd


def _require_apart(order: Order) -> None:
    if Path(order.origin.place) in (order.folder.root, *order.folder.root.parents):
        cause = f"The source {order.origin.place} holds {order.folder.root}, into which it would be copied."
        raise refuse("bad-source", cause, "Name the project's own folder.", permanent=True)


def fetch(order: Order, shell: Shell) -> str | None:
    """Returns the commit, where the origin is git."""
    shell.note(f"fetching {order.source.from_}")
    with fetching(order.folder) as disturbed:
        return _fetch(order, shell, disturbed)


def _fetch(order: Order, shell: Shell, disturbed: bool) -> str | None:
    tree = tree_of(order)
    tree.mkdir(parents=True, exist_ok=True)
    for other in set(order.folder.fetched.iterdir()) - {tree}:
        remove(other)
    if order.origin.ref:
        return _fetch_git(order, shell, tree, disturbed)
    status, lines = _call(shell.run, _rsync(order), order.fetch_env())
    if status:
        raise _failure(order, lines)
    return None


def _call(
    run: Callable[..., tuple[int, list[str]]], command: Sequence[str], env: Mapping[str, str]
) -> tuple[int, list[str]]:
    """A command that may log in to the origin."""
    return retry_dropped_login(
        lambda: run(command[0], command, env), lambda ended: shown(ended[1]) if ended[0] else None
    )


def _rsync(order: Order, *more: str) -> list[str]:
    """By content: size and time miss an edit made within a second, and see one where there is none."""
    command = ["rsync", "--recursive", "--links", "--executability", "--checksum", "--chmod=u+rwX"]
    command += ["--delete", *(f"--exclude={pattern}" for pattern in EXCLUDED)]
    if order.origin.remote:
        command += ["-e", order.origin.remote.rsync_shell(order.ssh_options)]
    return [*command, *more, "--", order.origin.place.rstrip("/") + "/", f"{tree_of(order)}/"]


def _git(order: Order, *arguments: str) -> list[str]:
    settings = [word for setting in _GIT_SETTINGS for word in ("-c", setting)]
    return ["git", "-C", str(tree_of(order)), "--git-dir=.git", *settings, *arguments]


def _git_origin(order: Order) -> list[str]:
    return [*[_ANY_OWNER] * order.origin.place.startswith("file:"), "--", order.origin.place]


def _git_env(order: Order) -> dict[str, str]:
    env = order.fetch_env()
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"):  # set inside a hook
        env.pop(name, None)
    if order.origin.remote:  # git adds the URL's port
        options = [word for option in order.ssh_options for word in ("-o", option)]
        env.update(GIT_SSH_COMMAND=shlex.join(["ssh", *options]), GIT_SSH_VARIANT="ssh")
    return {**env, "GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "LC_ALL": "C"}


def _fetch_git(order: Order, shell: Shell, tree: Path, disturbed: bool) -> str:
    unfinished, env, ref = order.folder.record("fetching"), _git_env(order), str(order.origin.ref)
    if unfinished.exists():  # a git that was killed leaves locks and stray files
        remove(tree)
        tree.mkdir()

    def head() -> str:
        status, lines = shell.ask("git", _git(order, "rev-parse", "--verify", "--quiet", "HEAD"), env)
        return "" if status else lines[-1]

    def is_restored() -> bool:
        return not disturbed or shell.ask("git", _git(order, "reset", "--quiet", "--hard"), env)[0] == 0

    if _COMMIT.fullmatch(ref) and head() == ref and is_restored():
        return ref
    write_json(unfinished, {"format": FORMAT})
    for step in (
        ["init", "--quiet"],
        ["config", "core.bare", "false"],
        ["fetch", "--progress", "--no-tags", "--depth=1", *_git_origin(order), ref],
        ["checkout", "--quiet", "--detach", "--force", "FETCH_HEAD"],
    ):
        status, lines = _call(shell.run, _git(order, *step), env)
        if status:
            if step[0] == "fetch" and status == 128 and not any((tree / ".git").glob("*.lock")):
                remove(unfinished)  # it gave up in good order
            raise _failure(order, lines)
    remove(unfinished)
    return head()


def remote_commit(order: Order, shell: Shell) -> str:
    """What a fetch would get. Nothing is written."""
    ref = str(order.origin.ref)
    if _COMMIT.fullmatch(ref):
        return ref
    commits = _list_refs(order, shell, ref, ref + "^{}")
    for name in (ref, f"refs/{ref}", f"refs/tags/{ref}", f"refs/heads/{ref}"):
        if name in commits:
            return commits.get(name + "^{}", commits[name])
    raise _failure(order, [f"couldn't find remote ref {ref}"])


def _list_refs(order: Order, shell: Shell, *patterns: str) -> dict[str, str]:
    """The commit of each of the origin's refs that match."""
    command = ["git", "-C", "/", "ls-remote", *_git_origin(order), *patterns]
    status, lines = _call(shell.ask, command, _git_env(order))
    if status:
        raise _failure(order, lines)
    return {name: commit for commit, _, name in (line.partition("\t") for line in lines)}


def files_differ(order: Order, shell: Shell) -> bool:
    """Whether a fetch would change the copy. Nothing is written."""
    status, lines = _call(shell.ask, _rsync(order, "--dry-run", "--out-format=%i"), order.fetch_env())
    if status:
        raise _failure(order, lines)
    return any(re.match(r"\*deleting|[>c][fdL]|\.f...p", line) for line in lines)


def _failure(order: Order, lines: Sequence[str]) -> Refusal:
    log, url = shown(lines), order.source.from_
    if "find remote ref" in log or "not our ref" in log or "unadvertised object" in log:
        fix = "Push it, or name a tag, a branch or a commit's full 40 digits."
        return refuse("ref-missing", f"The origin of {url} has no such ref.", fix, log=log)
    fix = "Check the path, and that the origin is up and readable by the service's user."
    if re.search(r"Permission denied \(|Host key verification|protocol version mismatch", log):
        fix = "A service has no ssh agent: run the role flodl.cluster.access, or set join.ssh.identity_file."
    elif "terminal prompts disabled" in log:
        fix = "Give the service's user a git credential helper, or use git+ssh://."
    return refuse("fetch-failed", f"Cannot fetch {url}.", fix, log=log)


@contextlib.contextmanager
def fetching(folder: Folder) -> Iterator[bool]:
    """Sets aside what is not ours, and lists what the fetch leaves. Yields whether anything was moved."""
    others = take_back(folder.fetched, written_in_fetched(folder), check=True).others
    for path in others:
        set_aside(path, folder.saved)
    try:
        yield bool(others)
    finally:
        record = {"format": FORMAT, "written": listing_of(folder.fetched) if folder.fetched.is_dir() else {}}
        if record != read_stored(folder.record("fetched")):
            write_json(folder.record("fetched"), record)


def written_in_fetched(folder: Folder) -> Listing:
    written = listing_in(folder.record("fetched"))
    return {**(_unlisted(folder) if written is None else written), "git/.git": BY_NAME}


def _unlisted(folder: Folder) -> Listing:
    """The first release kept no listing, but a build's record or a script's tree has the same files."""
    written: Listing = {}
    built = (read_stored(folder.record("build")) or {}).get("listing")
    copies = [folder.work, *folder.root.glob("trees/*")]
    for tree in filter(is_folder, (folder.fetched / "files", folder.fetched / "git")):
        listing = listing_of(tree)
        if digest(listing) != built:
            listing = {
                name: found
                for name, found in listing.items()
                if name == NAME or any(fingerprint(copy / name) == found for copy in copies)
            }
        written.update(under(tree.name, listing))
    return written
