"""Gentle restarts: whether a service is in the middle of a job, and how a controller keeps its port."""

from __future__ import annotations

import os
import shlex
from typing import Any, Mapping

from .. import commands
from ..files import read_json
from ..findings import refuse
from ..layout import APP
from ..release import CONTROLLER, JOIN
from ..site import Site

START_WAIT = 30.0


def is_training(site: Site) -> bool:
    """Whether to stop this host's agent may end a job, of either training workload."""
    child = site.running().get(JOIN, {}).get("child")
    news = site.do(lambda: read_json(site.layout.service_file(JOIN, "progress"))) or {}
    return news.get("phase") in ("dialing", "training") and news["pid"] == child


def hands_over(service: str, status: Mapping[str, Any] | None) -> bool:
    """Whether its agent holds a port. Such an agent is told to become the new release's, and not stopped."""
    return service == CONTROLLER and bool(status and status.get("listens"))


def require_startable(site: Site, release: str) -> None:
    """An agent that hands over to one which cannot start is lost, and with it all that waits at its port."""
    folder = site.layout.releases / release
    command = [str(folder / "env/bin/python"), "-I", str(folder / APP), "check"]

    def trial() -> str | None:
        ended = commands.run(command, stall=START_WAIT, env=dict(os.environ))
        return None if ended.ok else ended.output

    if (output := site.do(trial)) is not None:
        fix = f"Run it as {site.account.name}: {shlex.join(command)}"
        raise refuse("agent-not-started", f"The agent of release {release} cannot start.", fix, log=output)
