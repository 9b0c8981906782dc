"""The systemd unit that keeps a data mount up: apart from the agent, and back after a reboot or a crash."""

from __future__ import annotations

import glob
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Sequence

from ..access.trial import try_data
from ..base.diffs import Diff
from ..base.files import nearest_existing, remove, write_json
from ..base.findings import WARNING, Finding
from ..base.installed import FOLDER, LENT, NEEDED, Record, begin, ensure_folders, missing
from ..base.layout import FORMAT, Layout, read_stored
from ..base.remote import ssh_options
from ..base.request import DEFAULT_DATA_PATH
from ..base.site import Site
from ..system.launchd import LAUNCHD
from ..system.services import PROCESS, USER, Units, choose_kind, enable_linger, has_systemd, lingers
from ..system.unit import install_step
from . import sshfs
from .apparmor import FuseProfile
from .mount import (
    TIMEOUT,
    Mounter,
    ensure_data,
    health_of,
    is_running,
    parse_source,
    resolve,
    unit_suffix,
    units_of,
)

# Waits while anything else is mounted there, and takes the lock that `Mounter` takes. It is sh, so that
# the mount needs nothing of ours on the host.
_KEEP = "; ".join(
    [
        "point=$1 unmount=$2",
        "shift 2",
        'while kind=$(findmnt -no FSTYPE -M "$point"); do [ "$kind" = fuse.sshfs ]'
        ' && LC_ALL=C stat -f "$point" 2>&1 >/dev/null | grep -q "not connected"'
        ' && "$unmount" -uz "$point" || sleep 2; done',
        'exec 9<"$point"',
        'flock -n 9 && ! findmnt -M "$point" >/dev/null || exit 0',
        '[ -z "$(ls -A "$point")" ] || { echo "$point has files in it"; exec sleep 10 9<&-; }',
        "trap 'kill $!; wait; exit 0' TERM",
        '"$@" -f 9<&- & wait $!',
        "[ $? != 1 ] || exec sleep 5 9<&-",
    ]
)

_RECORD = {"point": str, "source": str, "kind": str}


@dataclass(frozen=True)
class MountUnit(Units):
    """A system or user unit that runs `command` in place of an agent."""

    command: Sequence[str] = ()
    settings: ClassVar[Sequence[str]] = ()

    def program(self, service: str) -> tuple[str, Sequence[str]]:
        return "data mount", self.command


@dataclass
class Kept:
    """The result of `ensure_kept`."""

    path: str | None = None
    steps: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    diffs: list[Diff] = field(default_factory=list)


def ensure_kept(
    site: Site,
    data_path: str | None,
    data_source: str | None,
    identity_file: str | None = None,
    options: Sequence[str] = (),
    *,
    timeout: float = TIMEOUT,
    awaited: bool = False,
    check: bool,
) -> Kept:
    """`ensure_data`, plus the mount point, the unit, and the end of an earlier mount.

    In check mode, `awaited` says that the host's keys are yet to be made.
    """
    if not data_source:
        steps = remove_kept(site, check=check)
        if steps and check:
            return Kept(str(site.account.expand(data_path)) if data_path else None, steps)
        return Kept(site.do(lambda: ensure_data(data_path, None, timeout=timeout, check=check)), steps)
    remote, path = parse_source(data_source), site.account.expand(data_path or DEFAULT_DATA_PATH)
    point = Path(site.do(lambda: str(resolve(path, timeout))))
    chosen = site.do(
        lambda: ssh_options(
            site.layout.root / "ssh", "data", identity_file, options, awaited=awaited and check
        )
    )
    mounter, kind = Mounter(point, remote, chosen, timeout), choose_kind(site.account, root=os.geteuid() == 0)
    kind = PROCESS if kind == LAUNCHD else kind
    kept = Kept(str(path), findings=[_not_at_boot(site, path)] if kind == PROCESS else [])
    wanted = {"format": FORMAT, "point": str(point), "source": data_source, "kind": kind}
    known = kept_mount(site)
    if known and known != wanted:
        if not check:
            site.do(lambda: try_data(remote, chosen))  # or a typing error would cost the mount that works
        kept.steps += remove_kept(site, check=check)
    if not check:
        _note_point(site, point)
    allowing: list[str] = []
    if os.geteuid() == 0 and not site.account.is_current:
        kept.steps += _prepare_as_root(site, mounter, check=check)
        allowing = FuseProfile().allow(point, check=check) if FuseProfile().is_enforced else []
    if check and (kept.steps or (allowing and not sshfs.mount_at(point))):  # these steps have to come first
        mounting = [f"mount {remote.spec} at {point}"]
    else:
        mounting = site.do(lambda: mounter.converge(check=True))
    kept.steps += allowing + mounting
    if known != wanted and not check:
        site.do(lambda: write_json(_record(site), wanted))
    if mounting and not check and not sshfs.mount_at(point):
        site.do(lambda: point.mkdir(parents=True, exist_ok=True))
    if kind != PROCESS:
        mount_unit = _mount_unit(site, kind, mounter)
        kept.diffs = mount_unit.diffs(unit_suffix(point))
        kept.steps += _ensure_unit(
            mount_unit, point, had=known == wanted, restart=bool(mounting), check=check
        )
    if mounting and not check:
        site.do(lambda: mounter.converge(check=False))
    return kept


def remove_kept(site: Site, *, check: bool) -> list[str]:
    """End this cluster's mount. Its folder stays, as does a mount that the user made."""
    known = kept_mount(site)
    if not known:
        return []
    point, remote = Path(known["point"]), parse_source(known["source"])

    def unmount() -> None:
        mount, servers = sshfs.mount_at(point), sshfs.servers_of(point)
        fits = mount and sshfs.serves(mount, remote, servers) and sshfs.owner_of(mount) == os.geteuid()
        ours = any(server.port for server in servers)
        if fits and not _is_shared(site, point) and (ours or health_of(point, TIMEOUT).dead):
            sshfs.clear(point)
        remove(_record(site))

    if not check:
        if known["kind"] != PROCESS:
            MountUnit(site, known["kind"]).uninstall(unit_suffix(point))
        site.do(unmount)
        if os.geteuid() == 0 and not site.do(lambda: _is_shared(site, point)):
            FuseProfile().withdraw(point)
    return [f"unmount {remote.spec} from {point}"]


def _is_shared(site: Site, point: Path) -> bool:
    """Whether another cluster keeps it too: by a unit, or else by an agent that runs."""
    roots = site.layout.root.parents[2].glob(f"*/hosts/{glob.escape(site.layout.root.name)}")
    others = [Layout(root) for root in roots if root != site.layout.root]
    files = (one.state / "data.json" for one in others if one.running())
    records = (read_stored(file, _RECORD) for file in files if file.exists())  # a damaged one may name it
    return any(not one or one["point"] == str(point) for one in records) or is_running(units_of(point))


def _note_point(site: Site, point: Path) -> None:
    def note() -> None:
        record = Record.of(site.layout)
        for folder in [] if sshfs.mount_at(point) else missing(point):
            record.note_place(FOLDER, folder, point=folder == point)
        record.note_place(NEEDED, point)

    begin(site)
    site.do(note)


def kept_mount(site: Site) -> dict[str, Any] | None:
    """The record of this cluster's mount, if it has one."""
    return site.do(lambda: read_stored(_record(site), _RECORD))


def _record(site: Site) -> Path:
    return site.layout.state / "data.json"


def _mount_unit(site: Site, kind: str, mounter: Mounter) -> MountUnit:
    point, mount = mounter.point, sshfs.command(mounter.point, mounter.remote, mounter.options)
    return MountUnit(site, kind, ["/bin/sh", "-c", _KEEP, "keep", str(point), sshfs.fusermount(), *mount])


def _ensure_unit(mount_unit: MountUnit, point: Path, *, had: bool, restart: bool, check: bool) -> list[str]:
    """A mount that works is never restarted: new options apply when it is next mounted."""
    site, kind, service = mount_unit.site, mount_unit.kind, unit_suffix(point)
    name, steps = mount_unit.file(service).name, []
    if kind == USER and not lingers(site.account):
        steps.append("enable linger")
        if not check:
            enable_linger(site)
    if fault := mount_unit.fault(service):
        steps.append(install_step("the mount", fault if had else None))
        if not check:
            mount_unit.install(service)
    if restart or not is_running(name):
        steps.append(f"start {name}")
        if not check:
            mount_unit.start(service)
    return steps


def _prepare_as_root(site: Site, mounter: Mounter, *, check: bool) -> list[str]:
    """What the service's user may not do: clear root's dead mount, and get a folder outside its home."""
    point, account, steps = mounter.point, site.account, []
    mount = sshfs.mount_at(point)
    if mount:
        theirs = sshfs.serves(mount, mounter.remote) and sshfs.owner_of(mount) != account.uid
        if not theirs or not health_of(point, mounter.timeout).dead:
            return []
        steps.append(f"clear the stale mount at {point}")
        if check:
            return steps
        sshfs.clear(point)
    silent = health_of(point, mounter.timeout).silent
    if silent or site.do(lambda: os.access(nearest_existing(point), os.W_OK)):
        return steps
    above = nearest_existing(point.parent)
    # The user could swap anything below a folder that it may write to for a link, and root would follow it.
    if site.do(lambda: any(os.access(folder, os.W_OK) for folder in (above, *above.parents))):
        return steps
    if not os.path.lexists(point):
        ensure_folders(account, [str(point)], check=check)
        steps.append(f"create {point}")
    elif point.is_dir() and point.stat().st_uid == 0 and not os.listdir(point):
        steps.append(f"give {point} to {account.name}")
        if not check:
            group = point.stat().st_gid
            site.do(lambda: Record.of(site.layout).note_place(LENT, point, group=group, point=True))
            os.chown(point, account.uid, account.gid, follow_symlinks=False)
    return steps


def _not_at_boot(site: Site, path: Path) -> Finding:
    fix = "Run the deploy again after a reboot, or start `fdl-deploy join` at boot."
    if has_systemd():
        linger = f"sudo loginctl enable-linger {shlex.quote(site.account.name)}"
        fix = f"Set deploy.become: true, or have an admin run `{linger}` and deploy again."
    return Finding("data-not-at-boot", f"Nothing will mount {path} again after a reboot.", fix, WARNING)
