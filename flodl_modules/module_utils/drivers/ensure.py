"""Brings one vendor's driver on this host in line with the cluster file, short of a reboot.

Ansible's `apt` and `dnf` would need the distribution's Python bindings, have no limit on a stall, and cannot
choose a version that several packages share.
"""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from ..base.download import peek
from ..base.driver_hold import hold_until_reboot, holding
from ..base.files import remove, write_atomically
from ..base.findings import NOTICE, WARNING, Finding, Refusal, refuse
from ..base.layout import FORMAT, read_stored
from ..base.looks import listed, read
from ..base.owned import matches_digest, set_aside, with_digest
from ..packages import run_when_unlocked
from ..source.shell import Shell, shown
from ..system.gpus.gpu import VENDOR_NAMES
from ..system.package_managers import Run
from .machine import SIGNING_FILES, Machine, read_machine, require_loadable, version_key
from .recipes import MODULES, DriverSettings, choose, recipe_for, upstream, vendors_for
from .repositories import HEAD, AptRepository, DnfRepository, Repository

STATE = Path("/var/lib/flodl-drivers")
LOADED = Path("/sys/module")
WANTED_UNITS = Path("/etc/systemd/system/multi-user.target.wants")
RIVALS = {"nvidia": ("nouveau", "nova_core"), "amd": ()}  # the kernel's own modules, which hold the cards
DEBIAN_MODULES = ("nvidia-current", "nvidia-current-open")  # the files, in Debian's own packaging
RUNFILE_TOOL = "/usr/bin/nvidia-uninstall"
KEY_BYTES = 1 << 16
_RECORD = {"version": str, "packages": {str: str}}


@dataclass
class Result:
    steps: list[str] = field(default_factory=list)  # what has changed, or in check mode would
    reboot: bool = False  # only a reboot loads the driver
    findings: list[dict[str, Any]] = field(default_factory=list)
    saved: list[str] = field(default_factory=list)  # where our files went that someone had edited


def boot_id() -> str:
    return read(Path("/proc/sys/kernel/random/boot_id")).strip()


def ensure_drivers(
    by_vendor: Mapping[str, DriverSettings],
    job: Callable[[], str | None],
    *,
    baking: bool,
    stall: float,
    check: bool,
    rebooting: bool = False,
) -> Result:
    """Nothing changes while `job` names one, and no agent begins one meanwhile, nor until the reboot if
    the caller is `rebooting` the host at once. Call it in a session of its own."""
    with contextlib.nullcontext() if check or baking or os.geteuid() else holding():
        result = _ensure(by_vendor, job, baking=baking, stall=stall, check=check)
        if rebooting and result.reboot:
            hold_until_reboot()
    return result


def _ensure(
    by_vendor: Mapping[str, DriverSettings],
    job: Callable[[], str | None],
    *,
    baking: bool,
    stall: float,
    check: bool,
) -> Result:
    machine, result = read_machine(), Result()
    run = partial(run_when_unlocked, Shell(stall, session=os.getsid(0)))
    drivers = []
    for vendor in vendors_for(by_vendor, machine, baking=baking):
        settings, record = (
            by_vendor.get(vendor, DriverSettings()),
            read_stored(STATE / f"{vendor}.json", _RECORD) or {},
        )
        loaded = "" if baking else read(LOADED / MODULES[vendor] / "version").strip()
        if not (record or settings.version) and (other := _built(run, vendor, machine) or loaded):
            cause = (
                f"{VENDOR_NAMES[vendor]}'s driver {other} was installed by other means, and is left as it is."
            )
            fix = f"To have it replaced and pinned, set deploy.drivers.{vendor}.version."
            result.findings.append(Finding("driver-unmanaged", cause, fix, NOTICE).to_json())
        else:
            drivers.append(_Driver(vendor, settings, record, machine, run, baking=baking, stall=stall))
    due = [(driver, driver.drift()) for driver in drivers]
    steps = [step for driver, drift in due for step in drift or driver.inactive()]
    result.reboot = any(driver.needs_reboot() for driver in drivers)
    if (steps or result.reboot) and (running := job()):
        cause = (
            f"This host runs {running}, so it does not yet {listed(steps or ['reboot to load its driver'])}."
        )
        fix = "Deploy again when that has ended. If it is this cluster's, `fdl-deploy down` stops it."
        return Result(findings=[*result.findings, Finding("driver-pending", cause, fix, WARNING).to_json()])
    if steps and os.geteuid() != 0:
        cause = f"Only root can {listed(steps)}."
        raise refuse("needs-root", cause, "Set deploy.become: true, or log in as root.", permanent=True)
    for driver in drivers:
        driver.require_possible()
    result.steps = steps
    if not check:
        for driver, drift in due:
            if drift:
                result.saved += driver.install()
            driver.activate()
        result.reboot = any(driver.needs_reboot() for driver in drivers)
    return result


def _built(run: Run, vendor: str, machine: Machine) -> str:
    """The version of the module on disk. The kernel's own amdgpu has none."""
    for name in (MODULES[vendor], *DEBIAN_MODULES * (vendor == "nvidia" and machine.family == "debian")):
        status, lines = run(["modinfo", "-k", machine.kernel or "", "-F", "version", name])
        if not status:
            return "".join(lines[:1])
    return ""


class _Driver:
    """`record` has the pinned `version` and `packages`, and the boot in which they replaced a loaded one."""

    def __init__(
        self,
        vendor: str,
        settings: DriverSettings,
        record: dict[str, Any],
        machine: Machine,
        run: Run,
        *,
        baking: bool,
        stall: float,
    ) -> None:
        self._recipe = recipe = recipe_for(vendor, settings, machine, record.get("version"))
        self._repository: Repository = (DnfRepository if machine.family == "rhel" else AptRepository)(
            recipe, run
        )
        self._wish, self._record, self._machine, self._run = settings, record, machine, run
        self._baking, self._stall, self._kernel = baking, stall, str(machine.kernel)
        self._installed = self._repository.installed()

    @property
    def _is_installed(self) -> bool:
        recipe, record = self._recipe, self._record
        pinned = record.get("packages", {}) if record.get("version") == recipe.version else {}
        return all(name in pinned and pinned[name] == self._installed.get(name) for name in recipe.pinned)

    @property
    def _built(self) -> str:
        return _built(self._run, self._recipe.vendor, self._machine)

    @property
    def _is_built(self) -> bool:
        return self._built == self._recipe.version if self._recipe.lockstep else bool(self._built)

    @property
    def _is_loaded(self) -> bool:
        return (LOADED / self._recipe.module).is_dir()

    def _files(self) -> dict[Path, str | None]:
        own = {Path(path): with_digest(HEAD + text) for path, text in self._recipe.files.items()}
        pins = self._repository.pin_files(self._record["version"], self._record["packages"])
        key = {self._repository.key_file: self._wish.key} if self._wish.key else {}
        return {**self._repository.source_files(), **key, **pins, **own}

    def drift(self) -> list[str]:
        """In words, what `install` would change."""
        recipe = self._recipe
        self._repository.source_files()  # which may refuse
        if not self._is_installed:
            return [
                f"install {VENDOR_NAMES[recipe.vendor]}'s driver {recipe.version} ({listed(recipe.pinned)})"
            ]
        needed = [*self._repository.prerequisites(self._kernel), *recipe.support]
        steps = [f"install {name}" for name in needed if name not in self._installed]
        steps += [f"update {path}" for path, text in self._files().items() if read(path) != (text or "")]
        steps += [f"enable {unit}" for unit in recipe.units if not (WANTED_UNITS / unit).is_symlink()]
        return steps + [f"build the module {recipe.module} for {self._kernel}"] * (not self._is_built)

    def needs_reboot(self) -> bool:
        """Before `install`, whether it will."""
        if self._baking:
            return False
        if not self._is_loaded:
            return any((LOADED / name).is_dir() for name in RIVALS[self._recipe.vendor])
        if not self._is_installed or self._record.get("replaced_during") == boot_id():
            return True
        return read(LOADED / self._recipe.module / "version").strip() != self._built

    def require_possible(self) -> None:
        if self._recipe.vendor == "nvidia" and not self._is_installed and os.path.exists(RUNFILE_TOOL):
            cause = "This host's driver is from NVIDIA's .run installer, whose files no package may replace."
            raise refuse("driver-unsupported", cause, f"Run `sudo {RUNFILE_TOOL}` first.", permanent=True)
        if not self._baking and (self.needs_reboot() or not self._is_loaded):
            require_loadable(self._machine)

    def install(self) -> list[str]:
        """Returns the files that it set aside. If no package changes, a failure restores the repository."""
        recipe, repository, files = self._recipe, self._repository, _Files()
        fresh_keys = [Path("/", name) for name in SIGNING_FILES if not os.path.exists(f"/{name}")]
        before = self._pinned_versions()
        try:
            files.write(
                {repository.key_file: self._wish.key or self._fetch_key(), **repository.source_files()}
            )
            offers = repository.offers()
            if (chosen := choose(recipe, offers, self._installed)) is None:
                raise self._unavailable(offers)
            version, packages = chosen
            repository.prepare(self._kernel)
            wanted = {name: packages[name] for name in recipe.pinned}
            replaces = self._is_loaded and wanted != before and not self._baking
            boot = boot_id() if replaces else self._record.get("replaced_during")
            self._record = {
                "format": FORMAT,
                "version": version,
                "packages": packages,
                "replaced_during": boot,
            }
            self._recipe = recipe_for(recipe.vendor, self._wish, self._machine, version)
            files.write({**self._files(), STATE / f"{recipe.vendor}.json": json.dumps(self._record)})
            repository.install(wanted, recipe.support)
            if not self._is_built:
                self._build()
        except Refusal:
            self._installed = repository.installed()
            if self._pinned_versions() == before:
                files.restore()
            raise
        finally:
            for key in fresh_keys if self._baking else ():  # DKMS made it, and no two clones may share one
                remove(key)
        self._installed = repository.installed()
        for unit in recipe.units:
            self._must(["systemctl", "add-wants", "multi-user.target", unit], f"{unit} cannot be enabled")
        return files.saved

    def _pinned_versions(self) -> dict[str, str | None]:
        return {name: self._installed.get(name) for name in self._recipe.pinned}

    def _fetch_key(self) -> str:
        """From the vendor, over HTTPS. A mirror is never trusted to name its own key."""
        if self._wish.mirror:
            cause = f"deploy.drivers.{self._recipe.vendor} has a mirror, and no key."
            raise refuse("missing-key", cause, "Add the key that signs it.", permanent=True)
        return peek(self._recipe.key_url, KEY_BYTES, headers={}, stall=self._stall).start.decode(
            errors="replace"
        )

    def _unavailable(self, offers: Mapping[str, Sequence[str]]) -> Refusal:
        recipe = self._recipe
        known = sorted(
            {upstream(one) for one in offers.get(recipe.pinned[0], ())}, key=version_key, reverse=True
        )
        cause = f"{recipe.url} does not have all of {listed(recipe.pinned)} for the driver {recipe.version}."
        fix = (
            f"Set deploy.drivers.{recipe.vendor}.version. It has {listed(known) or 'no'} {recipe.pinned[0]}."
        )
        return refuse("package-unavailable", cause, fix)

    def _build(self) -> None:
        """Installing builds it too, but only for the kernels whose headers were there."""
        lines = self._run(["dkms", "autoinstall", "-k", self._kernel])[1]
        if not self._is_built:
            cause = f"DKMS has built no module {self._recipe.module} for the kernel {self._kernel}."
            fix = "Read make.log under /var/lib/dkms. A new kernel may need a newer driver."
            raise refuse("driver-failed", cause, fix, log=shown(lines))

    def inactive(self) -> list[str]:
        """In words, what `activate` would change."""
        if self._baking or self.needs_reboot():
            return []
        stopped = [
            unit for unit in self._recipe.units if self._run(["systemctl", "is-active", "-q", unit])[0]
        ]
        return [f"load {self._recipe.module}"] * (not self._is_loaded) + [f"start {unit}" for unit in stopped]

    def activate(self) -> None:
        if self.inactive():
            self._must(["modprobe", self._recipe.module], f"The module {self._recipe.module} does not load")
            for unit in self._recipe.units:
                self._must(["systemctl", "start", unit], f"{unit} does not start")

    def _must(self, command: list[str], otherwise: str) -> None:
        status, lines = self._run(command)
        if status:
            raise refuse("driver-failed", f"{otherwise}.", "Read `journalctl -b` there.", log=shown(lines))


class _Files:
    """Writes files so that they can be put back."""

    def __init__(self) -> None:
        self.saved: list[str] = []
        self._before: dict[Path, bytes | None] = {}

    def write(self, files: Mapping[Path, str | None]) -> None:
        for path, text in files.items():
            self._before.setdefault(path, path.read_bytes() if path.exists() else None)
            if read(path) != (text or ""):
                if matches_digest(read(path)) is False:
                    self.saved.append(str(set_aside(path, STATE / "saved")))
                write_atomically(path, text) if text else remove(path)

    def restore(self) -> None:
        for path, content in self._before.items():
            remove(path) if content is None else write_atomically(path, content)
