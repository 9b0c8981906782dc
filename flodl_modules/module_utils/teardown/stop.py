"""Stops all that a cluster runs on this host, also across a reboot."""

from __future__ import annotations

import re
from typing import Callable, Sequence

from ..base.findings import Finding, Refusal
from ..base.isolate import as_refusal
from ..base.looks import entries, read
from ..base.processes import end_all, members
from ..base.site import Site
from ..data.keeper import kept_mount, remove_kept
from ..deploy.services import installed, remove_services
from ..network.install import remove_network
from ..network.settings import NetworkSettings
from ..script.record import ScriptStore
from ..source import stop_build
from ..source.order import Folder
from ..system.launchd import Daemons
from ..system.services import SYSTEM, USER, Detached, ServiceManager, Units, has_systemd
from ..system.unit import quote


def stop(site: Site, others: Sequence[str] = (), *, check: bool) -> list[str]:
    """One part that fails does not keep the rest running. A network that joined as one of `others` stays."""
    parts: list[Callable[[], list[str]]] = [
        lambda: _services(site, check),  # first, or an agent would build and mount again
        lambda: site.do(lambda: _build(site, check)),
        lambda: remove_kept(site, check=check),
        lambda: _network(site, others, check),
    ]
    steps: list[str] = []
    findings: list[Finding] = []
    log = ""
    for part in parts:
        try:
            steps += part()
        except (Refusal, OSError) as error:
            refusal = as_refusal(error)
            findings, log = [*findings, *refusal.findings], log or refusal.log
    if findings:
        raise Refusal(findings, log=log)
    return steps


def _services(site: Site, check: bool) -> list[str]:
    """Those on record, and those that run on although someone has deleted the record."""
    known, mount = installed(site), kept_mount(site)
    managers: dict[str, ServiceManager] = dict.fromkeys(site.running(), Detached(site))
    for units in [Units(site, SYSTEM), Units(site, USER)] if has_systemd() else []:
        managers.update(dict.fromkeys(site.do(lambda: _services_of(units)), units))  # noqa: B023
    managers.update(dict.fromkeys(Daemons(site).services(), Daemons(site)))
    strays = [name for name in managers if name not in known and not (mount and name.startswith("data-"))]
    steps = remove_services(site, check=check)
    for service in [] if check else strays:
        managers[service].uninstall(service)
    return [*steps, *(f"remove {service}" for service in strays)]


def _services_of(units: Units) -> list[str]:
    """A unit's name alone could be another user's cluster's, so it must name this host's folder too."""
    start, root = units.file("").stem, quote(str(units.site.layout.root))[1:-1]
    pattern = re.compile(re.escape(start) + r"(.+)\.service")
    found = ((pattern.fullmatch(file.name), file) for file in entries(units.folder))
    return [name[1] for name, file in found if name and root in read(file)]


def _build(site: Site, check: bool) -> list[str]:
    folder = Folder(site.layout.root / "source")
    mark = ScriptStore(site.layout).mark
    runs = folder.record("job").exists() or bool(members(mark))
    if runs and not check:
        stop_build(folder.root)
        end_all(mark)
    return ["stop the build"] if runs else []


def _network(site: Site, others: Sequence[str], check: bool) -> list[str]:
    settings = NetworkSettings.installed(site.cluster)
    return [] if settings and settings.host in others else remove_network(site.cluster, check=check)
