"""A vendor's signed repository and the pin on its driver, for apt and for dnf."""

from __future__ import annotations

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Iterable, Mapping, Protocol, Sequence

from ..base.findings import refuse
from ..base.looks import entries, listed, read
from ..base.owned import with_digest
from ..source.shell import shown
from ..system.package_managers import APT, DNF, Run, apt_install
from .recipes import Recipe

HEAD = "# Written by flodl-deploy for deploy.drivers.\n"
_UNSIGNED = re.compile(r"NO_PUBKEY|is not signed|GPG check FAILED|signatures? (were invalid|couldn't be)")
_UNKNOWN = re.compile(
    r"Unable to locate|no installation candidate|not installable|No match for|nothing provides"
)


class Repository(Protocol):
    key_file: Path

    def installed(self) -> dict[str, str]:
        """Each package's version."""

    def prerequisites(self, kernel: str) -> list[str]:
        """What must be there before the driver: the means to build its module, and to pin it."""

    def source_files(self) -> dict[Path, str | None]:
        """The text that each should have, or None for one that should not exist."""

    def pin_files(self, version: str, packages: Mapping[str, str]) -> dict[Path, str | None]: ...

    def offers(self) -> dict[str, list[str]]:
        """Reads the repository anew. Each package's versions there."""

    def prepare(self, kernel: str) -> None:
        """Install the prerequisites."""

    def install(self, packages: Mapping[str, str], others: Sequence[str]) -> None: ...


def checked(done: tuple[int, list[str]], what: str) -> list[str]:
    """The lines of a package manager that has succeeded."""
    status, lines = done
    if not status:
        return lines
    if any(map(_UNSIGNED.search, lines)):
        cause = f"A signature did not match its key, so this host could not {what}."
        fix = "Check the mirror, and that `key` under deploy.drivers is the key that signs it."
        raise refuse("driver-unsigned", cause, fix, log=shown(lines))
    if any(map(_UNKNOWN.search, lines)):
        cause = f"This host's repositories lack a package that it needs to {what}."
        fix = "For a kernel's headers, boot a kernel that they still have. On RHEL, enable EPEL and CRB."
        raise refuse("package-unavailable", cause, fix, log=shown(lines))
    fix = "Fix what the log shows, then run this again."
    raise refuse("packages-failed", f"This host could not {what}.", fix, log=shown(lines))


def require_only_driver(removed: Iterable[str], recipe: Recipe) -> None:
    """An install may remove packages of another version or kind of the driver, and nothing else."""
    if strangers := [one for one in removed if not any(fnmatch(one, name) for name in recipe.names)]:
        cause = f"To install the driver, the package manager would remove {listed(strangers)}."
        raise refuse("packages-failed", cause, "Remove them yourself if they may go.", permanent=True)


class AptRepository:
    SOURCES = Path("/etc/apt/sources.list")

    def __init__(self, recipe: Recipe, run: Run) -> None:
        self._recipe, self._run, self._name = recipe, run, f"flodl-{recipe.vendor}"
        self._place = recipe.url.partition("://")[2]
        self.key_file = Path(f"/etc/apt/keyrings/{self._name}.asc")

    def installed(self) -> dict[str, str]:
        query = ["dpkg-query", "-W", "-f", "${db:Status-Status} ${Package} ${Version}\n"]
        rows = map(str.split, checked(self._run(query), "list its packages"))
        return {row[1]: row[2] for row in rows if len(row) == 3 and row[0] == "installed"}

    def prerequisites(self, kernel: str) -> list[str]:
        return [f"linux-headers-{kernel}"]

    def source_files(self) -> dict[Path, str | None]:
        """apt stops working if two entries give one repository different keys, so an existing one serves."""
        own = Path(f"{self.SOURCES}.d/{self._name}.list")
        others = [one for one in entries(own.parent) if one.suffix in (".list", ".sources") and one != own]
        for file in (self.SOURCES, *others):
            text = re.sub(r"#.*", "", read(file))
            for entry in text.split("\n" if file.suffix == ".list" else "\n\n"):
                if re.search(rf"{re.escape(self._place)}/?(\s|$)", entry) and "Enabled: no" not in entry:
                    if re.search(r"(trusted|allow-insecure)(=|: *)yes", entry, re.IGNORECASE):
                        cause = (
                            f"{file} has the driver's repository, and turns off the check of its signature."
                        )
                        raise refuse("driver-unsigned", cause, "Remove that entry.", permanent=True)
                    return {own: None}
        entry = f"deb [signed-by={self.key_file}] {self._recipe.url} {self._recipe.suite}\n"
        return {own: with_digest(HEAD + entry)}

    def pin_files(self, version: str, packages: Mapping[str, str]) -> dict[Path, str | None]:
        """Above 1000, a pin holds even against a newer version that is installed."""
        pins = {
            **packages,
            **({" ".join(self._recipe.names): f"{version}-*"} if self._recipe.lockstep else {}),
        }
        text = "".join(
            f"Package: {name}\nPin: version {pin}\nPin-Priority: 1001\n\n" for name, pin in pins.items()
        )
        return {Path(f"/etc/apt/preferences.d/{self._name}"): with_digest(HEAD + text)}

    def offers(self) -> dict[str, list[str]]:
        """A failed update counts only if it leaves this repository unread, as another may be at fault."""
        update = self._run([*APT, "update"])
        offers: dict[str, list[str]] = {}
        for line in self._run(["apt-cache", "madison", *self._recipe.pinned])[1]:
            row = [cell.strip() for cell in line.split("|")]
            if len(row) == 3 and self._place in row[2]:
                offers.setdefault(row[0], []).append(row[1])
        if not offers or any(self._place in line and _UNSIGNED.search(line) for line in update[1]):
            failed = any(line.startswith(("E:", "Err:")) for line in update[1])
            checked((failed, update[1]), f"read {self._recipe.url}")
        return offers

    def prepare(self, kernel: str) -> None:
        """With the headers that follow each kernel's metapackage, so that DKMS can build for the next one."""
        metas = [name for name in self.installed() if re.fullmatch(r"linux-image-[a-z][\w.-]*", name)]
        wanted = [name.replace("-image-", "-headers-") for name in metas]
        wanted += [f"linux-modules-extra-{kernel}"] * (self._recipe.vendor == "amd")  # Ubuntu's DRM helpers
        offered = [
            name
            for name in wanted
            if any("|" in line for line in self._run(["apt-cache", "madison", name])[1])
        ]
        words = ["--no-remove", "--no-upgrade", *self.prerequisites(kernel), *offered]
        checked(apt_install(self._run, words), "get the kernel's headers")

    def install(self, packages: Mapping[str, str], others: Sequence[str]) -> None:
        words = ["--allow-downgrades", *(f"{name}={version}" for name, version in packages.items()), *others]
        plan = checked(apt_install(self._run, ["--simulate", *words]), "install the driver")
        require_only_driver((line.split()[1] for line in plan if line.startswith("Remv ")), self._recipe)
        checked(apt_install(self._run, words), "install the driver")


class DnfRepository:
    """`module_hotfixes` shows every branch, whichever module stream is enabled, and the lock picks one."""

    LOCKS = Path("/etc/dnf/plugins/versionlock.list")

    def __init__(self, recipe: Recipe, run: Run) -> None:
        self._recipe, self._run, self._name = recipe, run, f"flodl-{recipe.vendor}"
        self.key_file = Path(f"/etc/pki/rpm-gpg/RPM-GPG-KEY-{self._name}")

    def installed(self) -> dict[str, str]:
        """Also under its full name, as kernel-devel is there once for each kernel."""
        query = ["rpm", "-qa", "--qf", "%{NAME} %{NVRA} %{EPOCHNUM}:%{VERSION}-%{RELEASE}\n"]
        rows = map(str.split, checked(self._run(query), "list its packages"))
        return {name: row[2] for row in rows if len(row) == 3 for name in row[:2]}

    def prerequisites(self, kernel: str) -> list[str]:
        version, _, flavour = kernel.partition("+")
        return [
            "-".join(filter(None, ["kernel", flavour, "devel", version])),
            "python3-dnf-plugin-versionlock",
        ]

    def source_files(self) -> dict[Path, str | None]:
        text = (
            f"[{self._name}]\nname={self._name}\nbaseurl={self._recipe.url}\nmodule_hotfixes=1\n"
            f"gpgcheck=1\ngpgkey=file://{self.key_file}\n"
        )
        return {Path(f"/etc/yum.repos.d/{self._name}.repo"): with_digest(HEAD + text)}

    def pin_files(self, version: str, packages: Mapping[str, str]) -> dict[Path, str | None]:
        """The list is the host's own, and only the lines between our two marks change."""
        first, last = f"# {self._name} begins\n", f"# {self._name} ends\n"
        block = first + "".join(f"{name}-{pin}.*\n" for name, pin in packages.items()) + last
        before, _, rest = read(self.LOCKS).partition(first)
        before += "\n" * (before[-1:] not in ("", "\n"))
        return {self.LOCKS: before + block + rest.rpartition(last)[2]}

    def offers(self) -> dict[str, list[str]]:
        only = [f"--repo={self._name}", f"--setopt={self._name}.skip_if_unavailable=False", "--refresh"]
        query = [
            "repoquery",
            "--disableplugin=versionlock",
            "--qf=offer %{name} %{epoch}:%{version}-%{release}",
        ]
        offers: dict[str, list[str]] = {}
        for row in map(str.split, checked(self._run([*DNF, *only, *query]), f"read {self._recipe.url}")):
            if len(row) == 3 and row[0] == "offer":
                offers.setdefault(row[1], []).append(row[2])
        return offers

    def prepare(self, kernel: str) -> None:
        """dkms comes from EPEL, for which Rocky and AlmaLinux have a package of their own.

        It needs some kernel-devel-matched. The newest would bring the core of a new kernel without its
        modules, and the host would boot that next.
        """
        wanted = self.prerequisites(kernel)
        devel, _, version = wanted[0].partition("-devel-")
        matched = f"{devel}-devel-matched"
        found = self._run([*DNF, "repoquery", "--qf=%{name}", "dkms", "epel-release", matched])[1]
        wanted += [f"{matched}-{version}"] * (matched in found and matched not in self.installed())
        wanted += ["epel-release"] * ("dkms" not in found and "epel-release" in found)
        checked(self._run([*DNF, "install", *wanted]), "get the kernel's headers")

    def install(self, packages: Mapping[str, str], others: Sequence[str]) -> None:
        names = [f"{name}-{version}" for name, version in packages.items()]
        command = [*DNF, "--setopt=clean_requirements_on_remove=False", "install", *names, *others]
        done = self._run(command)
        if done[0]:  # as when the other kind of kernel module is in the way
            plan = self._run([*command, "--allowerasing", "--assumeno"])[1]
            if removed := "".join(re.findall(r"^Removing.*\n((?: .*\n)+)", "\n".join(plan), re.MULTILINE)):
                require_only_driver(re.findall(r"^ (\S+)", removed, re.MULTILINE), self._recipe)
                done = self._run([*command, "--allowerasing"])
        checked(done, "install the driver")
