"""Whether floDl's launcher has admitted this host: for a deploy, `status` and `start`."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ContextManager, Mapping

from ..access.relay import ask
from ..base.findings import Finding, Refusal, refuse
from ..base.gpu_faults import read_faults
from ..base.layout import UNREADABLE, Layout
from ..base.runs import FAILED, RUNNING, Run, read_runs
from ..install.release import JOIN, TOKEN, active_name
from ..joining import Patience, logs_of
from ..source import last_build
from ..versions.good import is_behind, pending, staged_releases
from .launcher import State, already_joined, is_open, launcher_state, lists, parse_reply, spoils_window
from .recipe import Place, Recipe, stamps_of
from .signature import TIME_LIMIT
from .tunnel import LOOPBACK, way_to_launcher

STEADY = 2.0  # seconds for which a binary that has yet to dial must live, to show that it can load
ADMISSION_LAG = 5.0  # the launcher lists a host a moment before its agent can tell of it
LATER = "It keeps its present run; the new build and settings apply from its next one."
UNSIGNED = "Its binary gave no model signature: see `fdl-deploy logs`."
UNDIALLED = "Its binary is still starting, and has not dialled: see `fdl-deploy status` later."
REFUSALS = ("already-joined", "not-admitted")


def await_launcher(layout: Layout, stall: float, until: str | None) -> dict[str, Any]:
    """`until` is joined or dialing. With None it is joined while the launcher's window is open."""
    recipe, first = _required_recipe(layout), _Agent.of(layout)
    way: ContextManager[tuple[str, int]]
    if stall:
        if first.phase == "resting" or layout.progress(JOIN) == UNREADABLE:
            layout.service_file(JOIN, "wake").touch()
        way = way_to_launcher(recipe, Place.of(layout))
    elif first.address:
        way = contextlib.nullcontext(first.address)  # the agent's tunnel, which saves a login
    else:
        raise refuse("not-joined", "The agent is not dialing.", "Wait for it.")
    with way as address:
        patience = Patience(stall + TIME_LIMIT * recipe.sig_probe * bool(stall and first.phase != "dialing"))
        while True:
            state, agent = launcher_state(address), _Agent.of(layout)
            later = [] if agent.is_current else [LATER]
            if agent.is_admitted and lists(state, recipe.host):
                return {"state": "joined", "notes": later}
            agent.raise_faults(first)
            if stalled := agent.stalled(recipe, state):
                raise Refusal([stalled], log=logs_of(layout, [JOIN]))
            looked = agent.is_idle and (agent.news != first.news if stall else agent.is_unchanged)
            refusable = is_open(state) and lists(state, recipe.host)
            if not refusable and (until == "dialing" or (until is None and not is_open(state))):
                alive = agent.phase == "dialing" and agent.lived >= STEADY
                if alive or (looked and agent.is_current and not is_open(state)):
                    why = f"The launcher's run is {state['phase']}" if state else "No launcher answers"
                    notes = [] if is_open(state) else [f"{why}; it joins the next one."]
                    unsigned = [UNSIGNED] if recipe.sig_probe and not agent.news.get("signed") else []
                    undialled = [UNDIALLED] if agent.awaits_answer else []
                    return {"state": "dialing", "notes": [*notes, *later, *unsigned, *undialled]}
            if stall and looked and not agent.is_current:
                layout.service_file(JOIN, "wake").touch()
            if not patience.lasts():
                raise _overdue(recipe, agent, state, patience.limit)


def _overdue(recipe: Recipe, agent: _Agent, state: State | None, limit: float) -> Refusal:
    place = f"{recipe.controller_host}:{recipe.controller_port}"
    cause = f"The launcher at {place} has not admitted {recipe.host} in {limit:.0f} s."
    fix = "Start a run with an open window, or set deploy.until: dialing."
    if not agent.is_current:
        cause += " The binary of an earlier deploy still runs."
        fix = "Deploy again when it has ended, or end it with `fdl-deploy down`."
    elif is_open(state):
        cause += " Its binary runs, and has not joined." * agent.awaits_answer
        fix = "See the log, and the launcher's."
    return refuse("not-joined", cause, fix, log=logs_of(agent.layout, [JOIN]))


def _recipe(layout: Layout, release: str | None = None) -> Recipe | None:
    manifest, join = layout.manifest(release), layout.service(JOIN, release)
    if not (manifest and join) or "workload" in manifest:  # floDl's manifest names none
        return None
    return Recipe(**join["settings"]["recipe"])


def _required_recipe(layout: Layout) -> Recipe:
    if recipe := _recipe(layout):
        return recipe
    raise refuse("no-release", "This host has no active release.", "Run the whole deploy.")


@dataclass(frozen=True)
class _Agent:
    layout: Layout
    status: Mapping[str, Any]  # the supervisor's
    news: Mapping[str, Any]  # the service's

    @classmethod
    def of(cls, layout: Layout) -> _Agent:
        status = layout.running().get(JOIN, {})
        news = layout.progress(JOIN)
        return cls(layout, status, news if news.get("pid", 0) == status.get("child") else {})

    @property
    def phase(self) -> str | None:
        return self.news.get("phase")

    @property
    def lived(self) -> float:
        """Seconds for which the binary has run."""
        return time.time() - float(self.news.get("dialing_at", 0))

    @property
    def is_admitted(self) -> bool:
        """An agent of the first release does not say. But a binary that is refused ends at once."""
        return self.phase == "dialing" and bool(self.news.get("admitted", self.lived >= STEADY))

    @property
    def awaits_answer(self) -> bool:
        return self.phase == "dialing" and not self.is_admitted

    @property
    def fault(self) -> Any:
        """One that has ended the service stands until the next has got through its first preparation."""
        if self.news and (self.phase, self.news.get("attempt")) != ("preparing", 1):
            return self.news.get("fault")
        return self.status.get("fault")

    @property
    def is_idle(self) -> bool:
        """Whether it waits for a window, with nothing wrong."""
        return self.phase == "resting" and not self.news.get("fault")

    @property
    def address(self) -> tuple[str, int] | None:
        """The launcher's, while the agent holds the way to it open."""
        holds = self.phase == "dialing" or (self.is_idle and "stamps" in self.news)
        return tuple(self.news["via"]) if holds and "via" in self.news else None

    @property
    def is_unchanged(self) -> bool:
        """Whether the files that its program rests on are as when it was prepared."""
        stamps = self.news.get("stamps")
        return stamps is not None and stamps == stamps_of(stamps)

    @property
    def is_current(self) -> bool:
        if self.status.get("release") != active_name(self.layout):
            return False
        folder = self.layout.root / "source"
        built = folder in Path(self.news.get("binary", "/")).parents
        build = last_build(folder) if built else None
        return build is None or str(build.binary) == self.news["binary"]

    def stalled(self, recipe: Recipe, state: State | None) -> Finding | None:
        """A trial ends as the binary dials, and a launcher answers at once. So one with no answer hangs.

        It is left to run, as it may only be slow, or be training by itself.
        """
        if not self.awaits_answer or self.lived < recipe.stall_timeout or lists(state, recipe.host):
            return None
        cause = f"The binary has run for over {recipe.stall_timeout:g} s, and has not joined or ended."
        fix = (
            "See its log. If it is only slow to start, raise deploy.stall_timeout. "
            "Otherwise mend it, and run `fdl-deploy down` and then `fdl-deploy up`."
        )
        return Finding("binary-stalled", cause, fix)

    def raise_faults(self, first: _Agent) -> None:
        """Those that it has met since the wait began."""
        if self.status.get("fault") and self.status.get("failures", 0) > first.status.get("failures", 0):
            fault = Refusal.from_json(self.status["fault"])
            raise Refusal(fault.findings, permanent=fault.permanent, log=logs_of(self.layout, [JOIN]))
        fresh = self.news != first.news and self.status.get("release") == active_name(self.layout)
        if fresh and self.phase == "resting" and self.news.get("fault"):
            findings = Refusal.from_json(self.news["fault"]).findings
            never_dialled = findings[0].code == "already-joined"  # so the log holds only earlier runs
            raise Refusal(findings, log="" if never_dialled else logs_of(self.layout, [JOIN]))

    def way(self, recipe: Recipe) -> ContextManager[tuple[str, int]]:
        address = self.address
        return contextlib.nullcontext(address) if address else way_to_launcher(recipe, Place.of(self.layout))

    def runs(self) -> list[Run]:
        """A kill or a power cut leaves a run on record as running."""
        runs = read_runs(self.layout.state, "flodl")
        live = self.news.get("run"), _Agent.of(self.layout).news.get("run")  # one may have begun meanwhile
        for run in runs:
            if run["outcome"] == RUNNING and run["run"] not in live:
                run.update({"outcome": FAILED, "cause": "its agent was killed, or the host went down"})
        return runs


def standing(layout: Layout) -> dict[str, Any]:
    agent, launcher = _Agent.of(layout), None
    recipe = _recipe(layout, agent.status.get("release")) or _recipe(layout)
    if recipe:
        with contextlib.suppress(Refusal), agent.way(recipe) as address:
            launcher = launcher_state(address)
    listed = bool(recipe and lists(launcher, recipe.host))
    agent, patience = _Agent.of(layout), Patience(ADMISSION_LAG)
    while listed and is_open(launcher) and agent.awaits_answer and patience.lasts():
        agent = _Agent.of(layout)
    runs = agent.runs()
    stalled = recipe and agent.stalled(_recipe(layout) or recipe, launcher)
    fault = stalled.to_json() if stalled else agent.fault and agent.fault["findings"][0]
    if JOIN not in layout.running():
        state = "stopped"
    elif agent.is_admitted and listed:
        state = "joined"
    elif recipe and listed and is_open(launcher) and agent.phase != "dialing":
        state, fault = "refused", already_joined(recipe.host).findings[0].to_json()
    elif fault:
        state = "refused" if fault["code"] in REFUSALS else "failing"
    elif agent.phase in ("dialing", "resting"):
        state = "dialing"
    else:
        state = agent.phase or "starting"
    sick = [] if state == "stopped" else read_faults(layout.service_file(JOIN, "health"))
    return {
        "state": state,
        "member": recipe and recipe.host,
        "running": agent.status.get("release"),
        "staged": active_name(layout) if is_behind(layout) else next(iter(staged_releases(layout)), None),
        "pending": pending(layout),
        "fault": fault or next((one.to_json() for one in sick), None),
        "gpu_faults": [one.to_json() for one in sick],
        "launcher": launcher,
        "runs": runs,
    }


def warning_before_stop(layout: Layout) -> Finding | None:
    """What to tell the user, if stopping the agent now would leave a dead member in an open window."""
    with contextlib.suppress(Refusal, OSError):  # nothing here may keep a host from stopping
        agent = _Agent.of(layout)
        address = agent.address if agent.is_admitted else None
        if address and (recipe := _recipe(layout, agent.status.get("release"))):
            state = launcher_state(address)
            return spoils_window(recipe.host) if is_open(state) and lists(state, recipe.host) else None
    return None


def start_run(layout: Layout) -> dict[str, Any]:
    """Has the launcher close its window. It trusts its own loopback, so no token goes through a tunnel."""
    agent = _Agent.of(layout)
    recipe = _recipe(layout, agent.status.get("release")) or _required_recipe(layout)
    token = layout.releases / str(agent.status.get("release") or active_name(layout)) / TOKEN
    is_local = recipe.controller_host in (LOOPBACK, "::1", "localhost")
    query = f"?token={token.read_text().strip()}" if token.exists() and not is_local else ""
    with agent.way(recipe) as address:
        state = launcher_state(address) or {}
        status, reply = parse_reply(ask(address, f"POST /start{query}"))
    if status == 200:
        return reply
    cause = f"The launcher did not start: {str(reply.get('error', 'it gave no answer'))[:300]}"
    if status == 403:
        fix = "Set cluster.controller.join.token, or run `fdl start` on the launcher's machine."
        raise refuse("wrong-token", cause, fix)
    if state.get("start_mode") == "auto":
        raise refuse("start-is-auto", cause, "Wait for it, or set cluster.controller.join.start: manual.")
    if state.get("phase") == "waiting":
        raise refuse("no-quorum", cause, "See in `fdl-deploy status` which hosts are missing.")
    raise refuse("window-closed", cause, "Start floDl's launcher again for a new run.")
