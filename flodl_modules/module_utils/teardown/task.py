"""The work of the module `teardown`. It goes by what is on the host, and needs no cluster file."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import Any, Mapping, Sequence

from ..base.findings import Refusal
from ..base.installed import FAR_LINE, Entry, Record
from ..base.site import Site
from ..deploy.services import with_window_warning
from ..deploy.written import is_installed
from .purge import Purge, finish_as_root, resolved
from .stop import stop


def tear_down(
    site: Site,
    *,
    purge: bool,
    others: Sequence[str] = (),
    nodes: Sequence[Mapping[str, Any]] = (),
    check: bool,
) -> dict[str, Any]:
    """`steps` says what changed and `stays` what a purge has left. `far_lines` are for the control node."""
    far_lines = site.do(lambda: _far_lines(site))
    absent = None if site.do(lambda: is_installed(site.layout)) else str(site.layout.flodl_home)
    stopped = with_window_warning(site, lambda: {"steps": stop(site, others, check=check)})
    steps, stays = stopped.pop("steps"), []
    if purge:
        root = os.geteuid() == 0
        done = site.do(lambda: _purge(site, nodes, root, check))
        if root:
            done["stays"] += finish_as_root(site.account, [Entry(**entry) for entry in done["for_root"]])
        if done["faults"]:
            raise Refusal.from_json({"findings": done["faults"]})
        steps, stays = steps + done["steps"], done["stays"]
    found = {"stays": stays, "far_lines": far_lines, "absent": absent}
    return {"changed": bool(steps), "steps": steps, **found, **stopped}


def _far_lines(site: Site) -> list[dict[str, Any]]:
    resolved(site.layout.flodl_home)  # first, so that a home that hangs is refused
    return [dict(entry.facts) for entry in Record.of(site.layout).own(FAR_LINE)]


def _purge(site: Site, nodes: Sequence[Mapping[str, Any]], root: bool, check: bool) -> dict[str, Any]:
    purge = Purge(site, check, nodes, root)
    purge.run()
    found = {"faults": [*map(asdict, purge.faults)], "for_root": [*map(asdict, purge.for_root)]}
    return {"steps": purge.steps, "stays": purge.stays, **found}
