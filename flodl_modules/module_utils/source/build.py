"""Fetches the source, builds it if anything has changed, and explains a build that fails.

The record is written last, so a build counts wholly or not at all.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base.diffs import hide_url_secrets
from ..base.files import digest, remove, write_json
from ..base.findings import ERROR, Finding, Refusal, refuse
from ..base.layout import ABSENT, FORMAT, Layout, read_stored
from ..base.owned import Listing, listing_of, names
from ..system.programs import install_fix, look_at_headers
from ..versions.good import spared
from . import kept, manifest, trees
from .fetch import fetch, files_differ, missing_program, remote_commit, require_cwd, tree_of
from .order import Order
from .shell import Shell, shown
from .work import Work

_VENDORS = {"cuda": "nvidia", "rocm": "amd"}
_UNDEFINED = re.compile(r"undefined (?:reference to|symbol:) [`'\u2018]?(.*)")
_OF_TORCH = re.compile(r"\b(c10|at|torch|caffe2)::|_ZNK?(3c10|2at|5torch|6caffe2)")
_OLD_STRING = re.compile(r"std::(basic_)?string\b|_Z\w*Ss")
_NEW_SYMBOL = re.compile(rb"_ZNK?(?:3c10|2at|5torch)\w{0,400}cxx11")
_NOT_FOUND = re.compile(r"\b(cargo|cmake|make|c\+\+|cc|g\+\+|gcc): (?:command )?not found")
_CUT_SHORT = re.compile(
    r"\b(Killed|Terminated|Interrupt|signal:? \d+|Error 1(29|3\d|43)|No space left|quota exceeded)\b"
)
_SETUP = ("cwd", "build", "bin", "libtorch", "env")  # build tools do not notice that these changed
_WORK = ({"setup": str, "sources": [str]}, {"setup": ABSENT})


def state_of(
    order: Order, last: Mapping[str, Any], published: Mapping[str, Any] | None, tree: str, commit: str | None
) -> dict[str, Any]:
    """All that a build depends on or hands on, as a diff shows it. `last` is the state on record."""
    origin = {"from": hide_url_secrets(order.source.from_), "commit": commit, "tree": tree}
    env = order.env_digest if order.env_is_declared else last.get("env")
    recipe = manifest.recipe_of(order.source, published)
    return {**origin, **recipe, "libtorch": order.libtorch_identity, "env": env}


def expected_state(order: Order, record: Mapping[str, Any] | None, ask_origin: bool) -> dict[str, Any]:
    """What `converge` would leave, as far as that is known without fetching."""
    unknown = {"from": hide_url_secrets(order.source.from_), "tree": "(to be fetched)"}
    if not record or not kept.is_laid_out(order.folder, record):
        return unknown
    state, shell, tree = record["state"], Shell(order.stall), tree_of(order)
    if order.origin.ref:
        commit = remote_commit(order, shell) if ask_origin else state["commit"]
        if commit != state["commit"]:
            return {**state, **unknown, "commit": commit}
    elif not tree.is_dir() or files_differ(order, shell) or digest(listing_of(tree)) != record["listing"]:
        return {**state, **unknown, "commit": None}
    return state_of(order, state, record["manifest"], state["tree"], state["commit"])


def converge(order: Order, shell: Shell) -> None:
    folder, tree = order.folder, tree_of(order)
    commit = fetch(order, shell)
    listing, published = listing_of(tree), manifest.read_manifest(tree, order.yaml_zip)
    # Publishing the same code again, with new arguments, needs no build.
    code = {name: found for name, found in listing.items() if name != manifest.NAME}
    record = kept.build_record(folder) or {}
    last, old = record.get("state", {}), record if kept.is_whole(folder, record) else None
    state = state_of(order, last, published, digest(code), commit)
    new = {"format": FORMAT, "state": state, "manifest": published, "listing": digest(listing)}
    # What an earlier release did not record counts as unchanged, so that an upgrade builds nothing.
    unchanged = all(last.get(key) in (None, state[key]) for key in ("tree", *_SETUP))
    if old and unchanged and kept.is_laid_out(folder, old):
        if {**old, **new} != old:
            write_json(folder.record("build"), {**old, **new})
        if not kept.has_job(folder):
            kept.lay_out_waiting(folder, old["kept"])
        return
    require_cwd(tree, state["cwd"])
    binary = _compile(order, shell, code, state)
    copy = kept.keep(folder, binary, _own_libraries(order, shell, binary, state["bin"]), code)
    with contextlib.suppress(OSError):  # a new cwd, while the sources wait for a job to end
        (folder.run / state["cwd"]).mkdir(parents=True)
    write_json(folder.record("build"), {**new, **copy})
    kept.prune(folder, [copy["kept"], *([old["kept"]] if old else []), *spared(Layout(folder.root.parent))])


def _compile(order: Order, shell: Shell, code: Listing, state: Mapping[str, Any]) -> Path:
    """Build on top of the last build where that can be trusted, else from nothing."""
    work, note, started = order.folder.work, order.folder.record("work"), time.time()
    setup, last = digest([state[key] for key in _SETUP]), read_stored(note, _WORK) or {}
    from_nothing = last.get("setup") != setup or not work.is_dir()
    write_json(note, {"format": FORMAT})  # until the build has ended in good order
    binary = Path(os.path.normpath(work / state["cwd"] / state["bin"]))
    tree = Work(order.folder, os.path.relpath(binary, work))
    tree.begin(tree_of(order), code, None if from_nothing else last["sources"])
    if order.origin.ref:  # for a build that asks git for its commit or its submodules
        (work / ".git").write_text(f"gitdir: {os.path.relpath(tree_of(order) / '.git', work)}\n")
    else:
        remove(work / ".git")

    shell.note(f"building: {state['build']}")
    command = ["/bin/sh", "-c", state["build"]]
    try:
        status, lines = shell.run("The build", command, order.build_env(), work / state["cwd"])
    finally:
        tree.end(code)
    if not status and not binary.is_file() and not from_nothing:
        return _compile(order, shell, code, state)
    if not status or not was_cut_short(status, lines):
        trees.flush(work, names(work), started)
        write_json(note, {"format": FORMAT, "setup": setup, "sources": list(code)})
    if status:
        raise failed_build(order, state["build"], status, lines)
    if not (binary.is_file() and os.access(binary, os.X_OK)):
        cause = f"The build succeeded, but left no program at {state['bin']} in {work / state['cwd']}."
        fix = "Set bin to the program's path relative to cwd, such as target/release/NAME."
        raise refuse("artifact-missing", cause, fix, permanent=True, log=shown(lines))
    return binary


def _own_libraries(order: Order, shell: Shell, binary: Path, name: str) -> list[Path]:
    """Has the loader link the binary without running it. Returns what it took from the build tree."""
    with binary.open("rb") as stream:
        if stream.read(4) != b"\x7fELF" or not shutil.which("ldd"):
            return []
    work, real = order.folder.work, order.folder.work.resolve()
    status, lines = shell.ask("ldd", ["ldd", "-r", str(binary)], {**order.build_env(), "LC_ALL": "C"})
    # Other people's libraries may have undefined functions that nothing calls.
    ours = tuple(f"({path}" for path in (work, real, binary))
    faults = [
        line.strip()
        for line in lines
        if "not found" in line or ("undefined symbol" in line and any(path in line for path in ours))
    ]
    if faults or (status and not any("not a dynamic executable" in line for line in lines)):
        raise unloadable(order, name, faults or lines)
    loaded = [Path(found[1]) for line in lines if (found := re.search(r" => (/.*) \(0x", line))]
    places = [path.parent.resolve() / path.name for path in loaded]
    return [work / path.relative_to(real) for path in places if real in path.parents]


def was_cut_short(status: int, lines: Sequence[str]) -> bool:
    """Whether a tool may have left half a file, which the next build would take for a whole one."""
    return not 0 <= status <= 128 or any(map(_CUT_SHORT.search, lines))


def failed_build(order: Order, command: str, status: int, lines: Sequence[str]) -> Refusal:
    log = shown(lines)
    absent = _NOT_FOUND.search(log)
    if absent:
        return missing_program({"cc": "gcc"}.get(absent[1], absent[1]))
    mismatch = abi_mismatch(order, lines)
    if mismatch:
        return Refusal([mismatch], log=log)
    cause = f"The build `{shown([command])}` ended with status {status}."
    fix = f"Fix what its log shows. All of it is in {order.folder.log}."
    if was_cut_short(status, lines):
        fix = "Something in it was killed or had no room: check memory and disk, or use fewer jobs (-j)."
    elif "linker `cc` not found" in log:
        fix = install_fix("c++")
    vendor = _VENDORS.get(order.libtorch_env.get("FDL_GPU_FEATURE", ""))
    headers = look_at_headers(vendor, ERROR, Path("/")).findings if vendor else []
    return Refusal([*headers, Finding("build-failed", cause, fix)], permanent=bool(headers), log=log)


def unloadable(order: Order, binary: str, lines: Sequence[str]) -> Refusal:
    mismatch = abi_mismatch(order, lines)
    if mismatch:
        return Refusal([mismatch], log=shown(lines))
    fix = "Install what it lacks, or put that on LD_LIBRARY_PATH in `env`."
    return refuse("binary-unloadable", f"{binary} was built, but does not load.", fix, log=shown(lines))


def abi_mismatch(order: Order, lines: Sequence[str]) -> Finding | None:
    """Only where libtorch's own symbols confirm it, since a forgotten -ltorch reads much the same."""
    undefined = [found[1] for found in map(_UNDEFINED.search, lines) if found and _OF_TORCH.search(found[1])]
    libtorch = order.libtorch_env.get("LIBTORCH_PATH")
    has_new = _has_new_abi(Path(libtorch, "lib")) if undefined and libtorch else None
    if has_new is False and any("cxx11" in symbol for symbol in undefined):
        cause = f"C++ ABI mismatch: {libtorch} has the pre-cxx11 ABI, and the build uses the cxx11 ABI."
        fix = "Use a cxx11 libtorch (every one from 2.7 on), or compile with -D_GLIBCXX_USE_CXX11_ABI=0."
    elif has_new and any(_OLD_STRING.search(symbol) and "cxx11" not in symbol for symbol in undefined):
        cause = f"C++ ABI mismatch: {libtorch} has the cxx11 ABI, and the build uses the pre-cxx11 ABI."
        fix = "Remove -D_GLIBCXX_USE_CXX11_ABI=0 from the build."
    else:
        return None
    return Finding("abi-mismatch", cause, fix)


def _has_new_abi(lib: Path) -> bool | None:
    for name in ("libc10.so", "libtorch_cpu.so", "libtorch.so"):
        try:
            with (lib / name).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                return _NEW_SYMBOL.search(data) is not None
        except (OSError, ValueError):
            continue
    return None
