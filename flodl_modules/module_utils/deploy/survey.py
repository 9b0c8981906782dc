"""What a host already has of a cluster, and what it would take to install the rest. Changes nothing."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any, Mapping, Sequence, cast

from ..base.bounded import bounded
from ..base.diffs import some
from ..base.files import free_bytes, nearest_existing, size_of
from ..base.findings import WARNING, Finding, Refusal, refuse
from ..base.isolate import Overdue, isolated
from ..base.layout import Layout
from ..base.looks import is_mac
from ..base.records import Folder, NodeSurvey, Survey
from ..base.roster import standing
from ..base.site import Site
from ..install.environment import environment_faults
from ..install.release import active_name, release_faults
from ..install.weights import Store, describe
from ..network.settings import Names
from ..system.gpus.memory import held_by
from ..system.launchd import LAUNCHD
from ..system.services import PROCESS, SYSTEM, choose_kind, has_systemd
from ..versions.good import describe_good, settle
from .services import ensure_services, installed, is_training
from .written import leftovers, saved_files

TIME_LIMIT = 60.0
DRIVER_LIMIT = 10.0


def survey(site: Site, nodes: Sequence[Mapping[str, Any]]) -> Survey:
    root = os.geteuid() == 0
    try:
        return bounded(lambda: _survey(site, nodes, root), account=site.account, timeout=TIME_LIMIT)
    except Overdue:
        places = ", ".join([str(site.layout.root), *(node["ckpt_dir"] for node in nodes)])
        cause = f"Looking at {places} took over {TIME_LIMIT:.0f} s."
        raise refuse("stalled", cause, "Check for a hung mount or a failing disk.") from None


def _survey(site: Site, nodes: Sequence[Mapping[str, Any]], root: bool) -> Survey:
    layout = site.layout
    kind = choose_kind(site.account, root=root)
    home = _folder(layout.root, layout.incoming)
    active = active_name(layout) if home["readable"] else None
    found: Survey = {
        "user": site.account.name,
        "root": root,
        "python": sys.executable if sys.prefix == sys.base_prefix else os.path.realpath(sys.executable),
        "manager": kind,
        "home": home,
        "flodl_home": str(layout.flodl_home),
        "active": active,
        "installed": False,
        "untidy": False,
        "good": None,
        "training": False,
        "network": os.path.exists(Names(site.cluster).settings),
        "nodes": {str(node["port"]): _node(site, node) for node in nodes},
        "manifest": None,
        "releases": [],
        "environments": [],
        "damage": {},
        "agents": {},
        "pending": [],
        "findings": [],
        **cast(Survey, standing(layout)),
    }
    if home["readable"]:
        releases = {folder.name: release_faults(folder) for folder in layout.releases.glob("*")}
        environments = {folder.name: environment_faults(folder) for folder in layout.envs.glob("*")}
        found = {
            **found,
            "manifest": layout.manifest(),
            "installed": bool(installed(site)),
            "untidy": settle(layout, serves=bool(installed(site)), check=True)
            or bool(leftovers(layout, site.account)),
            "good": describe_good(layout),
            "saved": saved_files(site),
            "training": is_training(site),
            "releases": [name for name, faults in releases.items() if not faults],
            "environments": [name for name, faults in environments.items() if not faults],
            "damage": {name: some(faults) for name, faults in {**releases, **environments}.items() if faults},
            "agents": _agents(layout),
            "pending": ensure_services(site, active, kind, check=True).steps if active else [],
            "findings": [finding.to_json() for finding in _service_findings(site, kind, root)],
        }
    return found


def _folder(path: Path, incoming: Path) -> Folder:
    """Where files for `path` would land, and whether the service's user may put them there."""
    existing = nearest_existing(path)
    readable = existing.is_dir() and os.access(existing, os.X_OK)
    return {
        "path": str(path),
        "existing": str(existing),
        "readable": readable,
        "writable": readable and os.access(existing, os.W_OK),
        "device": existing.stat().st_dev,
        "free": free_bytes(existing),
        "incoming": str(incoming),
        "received": sum(map(size_of, incoming.glob("*"))) if readable else 0,
    }


def _node(site: Site, node: Mapping[str, Any]) -> NodeSurvey:
    ckpt_dir = node["ckpt_dir"] or str(site.layout.root / "weights")  # the controller has none of its own
    store = Store.of(site.account, ckpt_dir, site.cluster, site.host, node["port"])
    folder = _folder(store.folder, store.incoming)
    files = describe(site.layout, store, readable=folder["readable"])
    return {**folder, "ckpt_dir": str(store.ckpt_dir), **files}


def _agents(layout: Layout) -> dict[str, dict[str, Any]]:
    """Each running agent's status, with its service's RAM and, for a stage, its bytes on each card."""
    running, manifest = layout.running(), layout.manifest()
    on_cards = [
        running[name]["child"]
        for name, service in (manifest["services"] if manifest else {}).items()
        if service["settings"].get("device") in ("cuda", "rocm") and running.get(name, {}).get("child")
    ]
    held: dict[str, dict[str, int]] = {}
    if on_cards:
        with contextlib.suppress(Overdue, Refusal):  # the probe tells of a driver that hangs
            held = isolated(lambda: held_by(on_cards, Path("/")), timeout=DRIVER_LIMIT)
    return {
        name: {**status, "rss": _rss(status.get("child")), "vram": held.get(str(status.get("child")), {})}
        for name, status in running.items()
    }


def _rss(pid: int | None) -> int:
    """The memory that a running service would give back."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    match = re.search(r"^RssAnon:\s*(\d+) kB", status, re.MULTILINE)
    return int(match.group(1)) * 1024 if match else 0


def _service_findings(site: Site, kind: str, root: bool) -> list[Finding]:
    findings = []
    if not root and {SYSTEM, LAUNCHD} & set(installed(site).values()):
        cause = "This cluster runs here as system services, and this login is not root."
        findings.append(Finding("needs-root", cause, "Set deploy.become: true, or run `down` with it first."))
    if kind == PROCESS and is_mac():
        cause = (
            "Only root can make launchd start the cluster, so it will not come back by itself after a reboot."
        )
        findings.append(Finding("no-restart", cause, "Set deploy.become: true.", WARNING))
    elif kind == PROCESS and not has_systemd():
        cause = "There is no systemd, so the cluster will not come back by itself after a reboot."
        findings.append(Finding("no-restart", cause, "Run the deploy again after one.", WARNING))
    elif kind == PROCESS:
        user = site.account.name
        fix = f"Have an admin run: sudo loginctl enable-linger {shlex.quote(user)}"
        if os.environ.get("SSH_CONNECTION") and _logout_kills():
            findings.append(
                Finding("needs-root", f"{user} may not linger, and logging out ends all it runs.", fix)
            )
        else:
            cause = (
                f"{user} may not linger, so the cluster will not come back by itself after a reboot, "
                "and a logout may clear a job's files in /dev/shm."
            )
            findings.append(Finding("no-restart", cause, fix, WARNING))
    return findings


def _logout_kills() -> bool:
    files = [Path("/etc/systemd/logind.conf"), *sorted(Path("/etc/systemd/logind.conf.d").glob("*.conf"))]
    text = "\n".join(file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    values = re.findall(r"^\s*KillUserProcesses\s*=\s*(\w+)", text, re.MULTILINE)
    return bool(values) and values[-1].lower() in ("yes", "true", "on", "1")
