"""Whether floDl's launcher has admitted this host: for a deploy, which waits, and for `status`."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ContextManager, Mapping

from ..base.client import Client
from ..base.files import read_json
from ..base.findings import Refusal, refuse
from ..base.layout import Layout
from ..install.release import JOIN, active_name
from ..joining import Patience, logs_of
from ..source import last_build
from ..versions.good import is_behind, pending, staged_releases
from .recipe import Place, Recipe
from .signature import TIME_LIMIT
from .tunnel import ANSWER_WAIT, launcher_state, way_to_launcher

OPEN = ("waiting", "staging")
STEADY = 2.0  # seconds for which the binary must live, so that one which cannot even load is not green
LATER = "It keeps its present run; the new build and settings apply from its next one."
UNSIGNED = "Its binary gave no model signature: see `fdl-deploy logs`."


def await_launcher(layout: Layout, stall: float, until: str | None) -> dict[str, Any]:
    """`until` is joined or dialing. With None it is joined while the launcher's window is open."""
    manifest = layout.manifest()
    if manifest is None or JOIN not in manifest["services"]:
        raise refuse("no-release", "This host has no active release.", "Run the whole deploy.")
    recipe = Recipe(**manifest["services"][JOIN]["settings"]["recipe"])
    first = _Agent.of(layout)
    way: ContextManager[tuple[str, int]]
    if stall:
        layout.service_file(JOIN, "wake").touch()
        way = way_to_launcher(recipe, Place.of(layout))
    elif first.phase == "dialing" and "via" in first.news:
        way = contextlib.nullcontext(tuple(first.news["via"]))  # the agent's tunnel, which saves a login
    else:
        raise refuse("not-joined", "The agent is not dialing.", "Wait for it.")
    with way as address:
        patience = Patience(stall + TIME_LIMIT * recipe.sig_probe * (first.phase != "dialing"))
        while True:
            state, agent = launcher_state(address), _Agent.of(layout)
            listed = state is not None and any(
                member.get("host") == recipe.host for member in state["members"]
            )
            is_open = state is not None and state["phase"] in OPEN
            later = [] if agent.is_current else [LATER]
            if listed and agent.phase == "dialing":
                return {"state": "joined", "notes": later}
            ended = agent.raise_faults(first)
            if until == "dialing" or (until is None and not is_open):
                if ended and state is None:
                    agent.raise_if_it_gave_up(recipe)
                if (ended and agent.is_current) or (agent.phase == "dialing" and agent.lived >= STEADY):
                    why = (
                        "No launcher answers" if state is None else f"The launcher's run is {state['phase']}"
                    )
                    notes = [] if is_open else [f"{why}; it joins the next one."]
                    unsigned = [UNSIGNED] if recipe.sig_probe and not agent.news["signed"] else []
                    return {"state": "dialing", "notes": [*notes, *later, *unsigned]}
            elif ended and is_open and agent.is_current and agent.attempt != first.attempt:
                cause = f"The launcher's window is open, and it did not admit {recipe.host}."
                fix = "See the log here and the launcher's: check the token, the model and the host's name."
                raise refuse("not-admitted", cause, fix, log=logs_of(layout, [JOIN]))
            if stall and ended and (not until or is_open):
                layout.service_file(JOIN, "wake").touch()
            if not patience.lasts():
                raise _overdue(recipe, agent, state, patience.limit)


def _overdue(recipe: Recipe, agent: _Agent, state: Mapping[str, Any] | None, limit: float) -> Refusal:
    place = f"{recipe.controller_host}:{recipe.controller_port}"
    cause = f"The launcher at {place} has not listed {recipe.host} in {limit:.0f} s."
    fix = "Start a run with an open window, or set deploy.until: dialing."
    if not agent.is_current:
        cause += " The binary of an earlier deploy still runs."
        fix = "Deploy again when it has ended, or end it with `fdl-deploy down`."
    elif state and state["phase"] in OPEN:
        fix = "See the log, and the launcher's."
    return refuse("not-joined", cause, fix, log=logs_of(agent.layout, [JOIN]))


@dataclass(frozen=True)
class _Agent:
    layout: Layout
    status: Mapping[str, Any]  # the supervisor's
    news: Mapping[str, Any]  # the service's

    @classmethod
    def of(cls, layout: Layout) -> _Agent:
        status = layout.running().get(JOIN, {})
        news = read_json(layout.service_file(JOIN, "progress")) or {}
        return cls(layout, status, news if news.get("pid", 0) == status.get("child") else {})

    @property
    def phase(self) -> str | None:
        return self.news.get("phase")

    @property
    def attempt(self) -> tuple[Any, Any]:
        return self.news.get("pid"), self.news.get("attempt")

    @property
    def lived(self) -> float:
        """Seconds for which this attempt's binary has run."""
        return float(self.news.get("resting_at", time.time()) - self.news["dialing_at"])

    @property
    def is_current(self) -> bool:
        if self.status.get("release") != active_name(self.layout):
            return False
        folder = self.layout.root / "source"
        built = folder in Path(self.news.get("binary", "/")).parents
        build = last_build(folder) if built else None
        return build is None or str(build.binary) == self.news["binary"]

    def raise_if_it_gave_up(self, recipe: Recipe) -> None:
        """floDl's agent goes on dialling a closed port for 30 s.

        A tunnel accepts and then hangs up, which may end it at once. There a signature vouches for it.
        """
        if self.news["status"] and self.lived < STEADY and not (recipe.ssh and self.news["signed"]):
            cause = "The binary failed at once, where floDl's agent would go on dialling."
            raise refuse("binary-failed", cause, "See its log.", log=logs_of(self.layout, [JOIN]))

    def raise_faults(self, first: _Agent) -> bool:
        """Whether an attempt has run its binary to a plain end since the wait began."""
        log = [JOIN]
        if self.status.get("fault") and self.status["failures"] > first.status.get("failures", 0):
            fault = Refusal.from_json(self.status["fault"])
            raise Refusal(fault.findings, permanent=fault.permanent, log=logs_of(self.layout, log))
        if (
            self.phase != "resting"
            or self.news == first.news
            or self.status["release"] != active_name(self.layout)
        ):
            return False
        if self.news["fault"]:
            raise Refusal(Refusal.from_json(self.news["fault"]).findings, log=logs_of(self.layout, log))
        if self.news["status"] not in (0, 1):  # floDl's own agent ends with no other
            cause = f"The binary ended with status {self.news['status']}."
            raise refuse("binary-failed", cause, "See its log.", log=logs_of(self.layout, log))
        return True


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
