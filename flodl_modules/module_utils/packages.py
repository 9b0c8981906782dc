"""Installs the programs and toolkit headers that a recipe needs, or names the command that would."""

from __future__ import annotations

import os
import re
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from .base.account import Account
from .base.commands import SERVICE_PATH
from .base.files import size_of
from .base.findings import Finding, Refusal, refuse
from .base.isolate import isolated
from .base.looks import Look, Seen, listed, take
from .base.request import MAX_TIMEOUT, Request
from .libtorch.ensure import ensure_libtorch
from .libtorch.judge import find_gpus
from .source.shell import Shell, shown
from .system.package_managers import Apt, PackageManager, find_package_manager
from .system.programs import HEADERS, look_at_programs, missing_headers
from .system.variants import variant_named, vendor_of

_NAME = re.compile(r"[A-Za-z0-9][\w.+-]*(?<!-)")  # to apt, a name that ends in - means "remove"
_LOCKED = re.compile(r"Could not get lock|lock (was|is) locked|(already|is) locked by|Failed to obtain.*lock")
_UNKNOWN = re.compile(r"Unable to locate package|no installation candidate|No match for argument")
_UNATTENDED = {
    "DEBIAN_FRONTEND": "noninteractive",
    "APT_LISTCHANGES_FRONTEND": "none",
    "APT_LISTBUGS_FRONTEND": "none",
    "NEEDRESTART_MODE": "l",  # or it restarts services, a running job among them
    "LC_ALL": "C",
    "PATH": SERVICE_PATH,
}
_ACTIVITY = (Path("/var/log/dpkg.log"), Path("/var/log/dnf.rpm.log"))


@dataclass(frozen=True)
class Needs:
    programs: Sequence[str] = ()
    toolkit: str | None = None  # nvidia or amd: the build needs that vendor's headers
    cuda: str | None = None  # the toolkit's version, where it is known


def needs_of_build(
    programs: Sequence[str],
    home: Path,
    libtorch: str | None,
    devices: Sequence[int] | None,
    env: Mapping[str, str],
    stall: float,
) -> Needs:
    """With the toolkit of the libtorch that the host is about to have. Call it as the service's user."""
    variant = variant_named(libtorch or "")
    if variant is None:
        try:
            gpus = find_gpus(devices, env, stall) if libtorch == "auto" else []
            due = ensure_libtorch(home, libtorch, gpus, env=env, stall=stall, check=True)
        except Refusal:  # installing libtorch will report it
            return Needs(programs)
        variant = variant_named(due.lacks or (due.active.folder.name if due.active else ""))
        if variant is None:
            return Needs(programs, due.active.vendor if due.active and due.active.vendor in HEADERS else None)
    vendor = vendor_of(variant.folder)
    return Needs(programs, vendor if vendor in HEADERS else None, variant.cuda)


def ensure_packages(
    needs: Needs, account: Account, *, env: Mapping[str, str] | None = None, stall: float = 120.0, check: bool
) -> list[str]:
    """The packages that were installed, or in check mode would be. What the account can run is left alone."""
    for program in needs.programs:
        if not _NAME.fullmatch(program):
            cause = f"{program!r} is not the name of a program."
            raise refuse("bad-request", cause, "Give a name such as rsync.", permanent=True)
    programs, headers = _lacking(needs, account, env or {}, stall)
    if not programs and not headers:
        return []
    manager = find_package_manager()
    packages = _packages(needs, programs, headers, manager or Apt())
    if not manager or os.geteuid() != 0:
        raise Refusal(_by_hand(programs, headers, packages, manager), permanent=True)
    if check:
        return packages
    # In a session of its own it has no terminal to ask on, and a dropped connection does not interrupt it.
    isolated(lambda: _install(manager, packages, bool(headers), stall))
    programs, headers = _lacking(needs, account, env or {}, stall)
    if programs or headers:
        cause = f"{listed(packages)} installed, but {account.name} finds no {listed([*programs, *headers])}."
        fix = "Check PATH, CUDA_HOME and ROCM_PATH in `env`, or reinstall the package."
        raise refuse("packages-failed", cause, fix, permanent=True)
    return packages


def _lacking(needs: Needs, account: Account, env: Mapping[str, str], stall: float) -> tuple[Any, Any]:
    """The programs and the headers that the probe would miss."""

    def work() -> Seen:
        requests = {name: Request(programs=[name], env=env, service=True) for name in needs.programs}
        programs = [name for name, one in requests.items() if look_at_programs(one, account).findings]
        headers = missing_headers(needs.toolkit, Path("/")) if needs.toolkit else []
        return Seen({"programs": programs, "headers": headers})

    late = Finding("stalled", f"The search of PATH took over {stall:g} s.", "Look for a hung mount on it.")
    seen = take(Look(work, late), Request(env=env, service=True, timeout=min(stall, MAX_TIMEOUT)), account)
    if seen.findings:
        raise Refusal(seen.findings)
    return seen.facts["programs"], seen.facts["headers"]


def _packages(
    needs: Needs, programs: Sequence[str], headers: Sequence[str], manager: PackageManager
) -> list[str]:
    names = [manager.package_of(program) for program in programs]
    for name in (HEADERS[str(needs.toolkit)][header] for header in headers):
        if name == "cuda-toolkit" and needs.cuda:  # alone, the name means the newest, whatever libtorch has
            name += "-" + needs.cuda.replace(".", "-")
        names.append(manager.headers_package(name))
    return list(dict.fromkeys(names))


def _by_hand(
    programs: Sequence[str], headers: Sequence[str], packages: Sequence[str], manager: PackageManager | None
) -> list[Finding]:
    command = shlex.join(["sudo", (manager or Apt()).by_hand, "install", *packages])
    why, fix = "this login is not root", f"Set deploy.become: true, or have an admin run: {command}"
    if manager is None:
        why, fix = "it has neither apt nor dnf", f"Install the like of Debian's {' '.join(packages)}."
    if "cargo" in programs:
        fix += "\nA cargo from rustup, in ~/.cargo/bin, serves too and needs no root."
    kinds = {
        "program-missing": listed(programs),
        "headers-missing": headers and f"the headers {listed(headers)}",
    }
    return [Finding(code, f"This host lacks {what}, and {why}.", fix) for code, what in kinds.items() if what]


def _install(manager: PackageManager, packages: Sequence[str], from_vendor: bool, stall: float) -> None:
    shell = Shell(stall, session=os.getsid(0))
    status, lines = manager.install(lambda command: run_when_unlocked(shell, command), packages)
    if not status:
        return
    if any(map(_UNKNOWN.search, lines)):
        cause = f"This host's repositories do not offer all of {listed(packages)}, so nothing was installed."
        fix = (
            f"Add {'the GPU vendor' if from_vendor else 'the distribution'}'s repository, or a mirror of it."
        )
        raise refuse("package-unavailable", cause, fix, log=shown(lines))
    cause = f"{manager.program} could not install {listed(packages)}."
    raise refuse("packages-failed", cause, "Fix what its log shows, then run this again.", log=shown(lines))


def run_when_unlocked(shell: Shell, command: Sequence[str]) -> tuple[int, list[str]]:
    """Waits for another package manager for as long as that is installing something."""
    activity, since = None, time.monotonic()
    while True:
        status, lines = shell.ask(command[0], command, {**os.environ, **_UNATTENDED})
        if not status or not any(map(_LOCKED.search, lines)):
            return status, lines
        if activity != (activity := [size_of(log) for log in _ACTIVITY]):
            since = time.monotonic()
        if time.monotonic() - since > shell.stall:
            cause = (
                f"Another package manager holds the lock, and has installed nothing for {shell.stall:g} s."
            )
            fix = "Let it finish, or end it. Never delete the lock file."
            raise refuse("packages-locked", cause, fix, log=shown(lines))
        time.sleep(min(2.0, shell.stall / 4))
