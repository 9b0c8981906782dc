"""Whether the controller has admitted this host: by waiting for it, or at a glance."""

from __future__ import annotations

from typing import Any

from ..agent.admission import await_launcher
from ..agent.cohort import await_cohort
from ..base.delegate import in_release
from ..base.findings import Refusal
from ..base.layout import Layout
from ..joining import await_listed
from ..versions.good import is_behind


def await_admission(layout: Layout, stall: float, until: str | None) -> dict[str, Any]:
    """For a training host. With a `stall` of 0 it looks once, and neither wakes nor orders anything."""
    manifest = layout.manifest()
    if manifest and manifest.get("workload") == "torch":
        found = in_release(layout, await_cohort, manifest, stall, until)
    else:
        found = await_launcher(layout, stall, until)
    return {"changed": False, **found, "pending": is_behind(layout)}


def glance(layout: Layout, until: str | None) -> dict[str, Any] | None:
    """What the wait would return, or None where it would have to wait."""
    try:
        if "model" not in (layout.manifest() or {}):
            return await_admission(layout, 0, until)
        in_release(layout, await_listed, 0)
    except (Refusal, OSError):
        return None
    return {"state": "joined"}
