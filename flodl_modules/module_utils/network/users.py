"""Checks before the private network changes: whether a service uses it, and whose name and token it has."""

from __future__ import annotations

import os
import re
from typing import Sequence

from ..base.files import canonical, read_json
from ..base.findings import refuse
from ..base.site import Site
from .settings import STATUS, Names, NetworkSettings, read_record


def is_in_use(site: Site) -> bool:
    """Whether a running service has the hub's address in its settings, to listen on or to dial."""
    installed = NetworkSettings.installed(site.cluster)
    if installed is None:
        return False

    def settings() -> str:
        running = site.layout.running().items()
        releases = site.layout.releases
        return canonical(
            [read_json(releases / one.get("release", "") / f"{name}.json") for name, one in running]
        )

    return re.search(rf'"{re.escape(installed.hub_address)}[":]', site.do(settings)) is not None


def check_alone(site: Site, others: Sequence[str]) -> None:
    """A machine has one interface for each cluster, whichever login reaches it."""
    installed = NetworkSettings.installed(site.cluster)
    if installed and installed.host in others:
        cause = f"{site.host} is the machine that joined the private network as {installed.host}."
        fix = "Reach each machine through one login. If you renamed the host, run `fdl-deploy down` first."
        raise refuse("duplicate-host", cause, fix, permanent=True)


def check_same_token(site: Site, secret: str) -> None:
    """For a run that leaves hosts out: a new token here would part this host from them."""
    names = Names(site.cluster)
    connected = read_record(names.status, STATUS).get("connected")
    if connected and os.access(names.secret, os.R_OK) and names.secret.read_text() != secret:
        cause = f"This run changes the token on {site.host}, and hosts outside --limit keep the old one."
        raise refuse("limit-splits-cluster", cause, "Run without --limit.", permanent=True)
