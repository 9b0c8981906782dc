"""How a host of floDl's workload stands: its agent, its releases, and the launcher as seen from here."""

from __future__ import annotations

import contextlib
from typing import Any

from ..base.client import Client
from ..base.files import read_json
from ..base.findings import Refusal
from ..base.layout import Layout
from ..install.release import JOIN, active_name
from ..versions.good import is_behind, pending, staged_releases
from .recipe import Place, Recipe
from .tunnel import ANSWER_WAIT, way_to_launcher


def standing(layout: Layout) -> dict[str, Any]:
    status, active = layout.running().get(JOIN), active_name(layout)
    news = read_json(layout.service_file(JOIN, "progress")) or {}
    news = news if status and news.get("pid", 0) == status.get("child") else {}
    join = layout.service(JOIN)
    recipe = Recipe(**join["settings"]["recipe"]) if join and status is not None else None
    launcher = recipe and _launcher(recipe, layout)
    state = (
        "stopped" if status is None else news.get("phase", "starting" if status.get("child") else "failing")
    )
    if recipe and launcher and state == "dialing":
        state = "joined" if any(one.get("host") == recipe.host for one in launcher["members"]) else state
    fault = news.get("fault") if news else (status or {}).get("fault")
    return {
        "state": state,
        "running": status and status.get("release"),
        "staged": active if is_behind(layout) else next(iter(staged_releases(layout)), None),
        "pending": pending(layout),
        "fault": fault and fault["findings"][0],
        "launcher": launcher,
    }


def _launcher(recipe: Recipe, layout: Layout) -> dict[str, Any] | None:
    with contextlib.suppress(Refusal), way_to_launcher(recipe, Place.of(layout)) as address:
        return Client.direct(*address, timeout=ANSWER_WAIT).state()
    return None
