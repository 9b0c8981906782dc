"""A host's copy of its cluster's roster, the list of hosts that it was deployed on.

Also finds the other clusters that run on this machine, with their copies.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from .files import write_atomically
from .isolate import Overdue, isolated
from .layout import Layout
from .machine import identity
from .processes import running_agents

LIMIT = 2 << 20
TIMEOUT = 10.0


def roster_file(layout: Layout) -> Path:
    return layout.root / "roster.json"


def read_roster(layout: Layout) -> str | None:
    with contextlib.suppress(OSError), roster_file(layout).open(errors="replace") as stream:
        return stream.read(LIMIT)
    return None


def keep_roster(layout: Layout, text: str) -> None:
    """Only where the cluster has a folder anyway."""
    if layout.root.is_dir() and read_roster(layout) != text:
        write_atomically(roster_file(layout), text, 0o600)


def standing(layout: Layout) -> dict[str, Any]:
    """The survey's fields on this machine's identity, its roster and whether it is leaving."""
    retiring = os.path.exists(layout.retiring)
    return {**identity(layout), "roster": read_roster(layout), "retiring": retiring}


def neighbours(layout: Layout) -> list[dict[str, Any]]:
    """The other clusters or homes whose agents run on this machine under the same host name."""
    services: dict[Path, list[str]] = {}
    with contextlib.suppress(Overdue):  # a process that is stuck on a dead mount may block its reader
        agents = isolated(lambda: [(str(one.root), name) for one, name in running_agents()], timeout=TIMEOUT)
        for root, service in ((Path(root), service) for root, service in agents):
            if root.match("clusters/*/hosts/*") and root.name == layout.root.name and root != layout.root:
                services.setdefault(root, []).append(service)
    return [_describe(Layout(root), names) for root, names in sorted(services.items())]


def _describe(layout: Layout, services: list[str]) -> dict[str, Any]:
    """`hidden` says that this login may not read its roster."""

    def look() -> dict[str, Any]:
        roster = read_roster(layout)
        return {"roster": roster, "hidden": roster is None and not os.access(layout.root, os.W_OK)}

    found = {"cluster": layout.root.parents[1].name, "home": str(layout.flodl_home), "services": services}
    with contextlib.suppress(Overdue):  # its home may be a mount that hangs
        return {**found, **isolated(look, timeout=TIMEOUT)}
    return {**found, "roster": None, "hidden": True}
