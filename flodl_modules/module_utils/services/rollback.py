"""Returns a host to the last version that came up."""

from __future__ import annotations

from ..findings import refuse
from ..good import last_good, restore_program
from ..joining import await_idle, try_in_release
from ..libtorch.restore import restore_variant
from ..site import Site
from .converge import ensure_services


def roll_back(site: Site, stall: float, *, force: bool) -> list[str]:
    """As gently as a deploy goes forward. Returns what had to change, in words."""
    layout = site.layout
    good = site.do(lambda: last_good(layout))
    if good is None:
        raise refuse("no-release", "No version has come up on this host yet.", "Run the whole deploy.")
    site.do(lambda: try_in_release(layout, await_idle, stall, drain=False, own_only=True))
    steps = site.do(lambda: restore_variant(layout, good) + restore_program(layout, good))
    return steps + ensure_services(site, good["release"], force=force, stall=stall, check=False)
