"""Says why a build failed, where its log and this host tell."""

from __future__ import annotations

import mmap
import re
from pathlib import Path
from typing import Sequence

from ..base.findings import ERROR, Finding, Refusal, refuse
from ..system.programs import install_commands, look_at_headers
from .fetch import missing_program
from .order import Order
from .shell import shown

_VENDORS = {"cuda": "nvidia", "rocm": "amd"}
_UNDEFINED = re.compile(r"undefined (?:reference to|symbol:) [`'\u2018]?(.*)")
_OF_TORCH = re.compile(r"\b(c10|at|torch|caffe2)::|_ZNK?(3c10|2at|5torch|6caffe2)")
_OLD_STRING = re.compile(r"std::(basic_)?string\b|_Z\w*Ss")
_NEW_SYMBOL = re.compile(rb"_ZNK?(?:3c10|2at|5torch)\w{0,400}cxx11")
_NOT_FOUND = re.compile(r"\b(cargo|cmake|make|c\+\+|cc|g\+\+|gcc): (?:command )?not found")
_CUT_SHORT = re.compile(
    r"\b(Killed|Terminated|Interrupt|signal:? \d+|Error 1(29|3\d|43)|No space left|quota exceeded)\b"
)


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
        fix = f"Run {install_commands('g++', 'gcc-c++')}."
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
