"""The distributions' package managers: what each calls a package, and how it installs one."""

from __future__ import annotations

import shutil
from typing import Callable, List, Protocol, Sequence, Tuple

from ..base.commands import SERVICE_PATH
from .programs import packages_of

Run = Callable[[Sequence[str]], Tuple[int, List[str]]]  # a command's exit status and lines of output
# What these only recommend, and are of little use without.
COMPANIONS = {"cmake": "make", "git": "ca-certificates"}
_KEEP_SETTINGS = ("--force-confdef", "--force-confold")
_DPKG_OPTIONS = ("-o", "Dpkg::Use-Pty=0", *(f"-oDpkg::Options::={one}" for one in _KEEP_SETTINGS))
APT = ("apt-get", "-q", "-y", *_DPKG_OPTIONS)
DNF = ("dnf", "-y", "--setopt=install_weak_deps=False", "--setopt=exit_on_lock=True")


def apt_install(run: Run, words: Sequence[str]) -> tuple[int, list[str]]:
    """Finishes an earlier install first, if that was interrupted."""
    command = [*APT, "--no-install-recommends", "install", *words]
    done = run(command)
    if any("dpkg was interrupted" in line for line in done[1]):
        run(["dpkg", *_KEEP_SETTINGS, "--configure", "-a"])
        return run(command)
    return done


class PackageManager(Protocol):
    program: str
    by_hand: str  # the command that an admin would type

    def package_of(self, program: str) -> str: ...

    def headers_package(self, debian_name: str) -> str: ...

    def install(self, run: Run, packages: Sequence[str]) -> tuple[int, list[str]]: ...


class Apt:
    program, by_hand = "apt-get", "apt"

    def package_of(self, program: str) -> str:
        return packages_of(program)[0]

    def headers_package(self, debian_name: str) -> str:
        return debian_name

    def install(self, run: Run, packages: Sequence[str]) -> tuple[int, list[str]]:
        """The package lists are refreshed only where they fall short."""
        companions = [COMPANIONS[name] for name in packages if name in COMPANIONS]
        absent = [name for name in companions if run(["dpkg", "-s", name])[0]]
        # --reinstall, since a package may be on record although its program is gone.
        words = ["--no-remove", "--reinstall", *packages, *absent]
        status, lines = apt_install(run, words)
        skipped = any("it cannot be downloaded" in line for line in lines)  # which apt counts as success
        if skipped or (status and not any(line.startswith("dpkg: error") for line in lines)):
            refresh = run([*APT, "update"])[1]
            status, lines = apt_install(run, words)
            lines = [line for line in refresh if line.startswith(("E:", "W:"))] + lines
        return status, lines


class Dnf:
    program, by_hand = "dnf", "dnf"

    def package_of(self, program: str) -> str:
        return packages_of(program)[1]

    def headers_package(self, debian_name: str) -> str:
        return debian_name.replace("-dev", "-devel")

    def install(self, run: Run, packages: Sequence[str]) -> tuple[int, list[str]]:
        return run([*DNF, "install", *packages])


MANAGERS: tuple[PackageManager, ...] = (Apt(), Dnf())


def find_package_manager() -> PackageManager | None:
    return next((one for one in MANAGERS if shutil.which(one.program, path=SERVICE_PATH)), None)
