"""A torch cluster's controller: its routes, its /state.json, its /metrics and its start."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from flodl_modules.module_utils.base.findings import Refusal

from ..control import clock
from ..control.admission import Admission
from ..control.gpu_faults import gpu_figures
from ..control.listener import Listener
from ..control.server import (
    State,
    common_state,
    control_routes,
    log_start,
    open_port,
    pending_here,
    refusal_body,
)
from ..links.callers import caller_of
from ..protocol import Message
from ..settings import Settings
from .coordinator import CohortConfig, Coordinator
from .membership import HostMember
from .routes import run_routes
from .submission import Submissions
from .watch import Watch

TICK = 0.2
UNHEARD = "its upgrade; it trains on with an agent that cannot dial this controller, until its ranks end"


def describe(coordinator: Coordinator) -> State:
    config, run, phase = coordinator.config, coordinator.run, coordinator.phase
    is_open = phase in ("waiting", "staging")
    members, offered, sick = [], 0, coordinator.members.gpu_faults
    lost = {peer.host for peer in run.cohort if peer.fate == "lost"}
    for member in coordinator.members:
        hello, formed = member.hello, run.phase != "open"
        ranks = run.ranks_of(hello.host) if formed else list(range(offered, offered + hello.ranks))
        if not formed and hello.host in sick:
            ranks = []
        offered += len(ranks)
        training = member.report is not None and member.report.stage == "running"
        members.append(
            {
                "host": hello.host,
                "ranks": [] if formed and hello.host in lost else ranks,
                "local_devices": hello.devices,
                "gpus": hello.gpus,
                "libtorch": hello.build,
                "joined_at_secs": int(member.joined_at - coordinator.started_at),
                "addr": member.ip,
                "release": hello.release,
                "signature": hello.signature,
                "state": "training" if training else "done" if ranks and phase == "done" else "waiting",
            }
        )
    present = {member.host: member.hello.ranks for member in coordinator.members}
    fit = {host: ranks for host, ranks in present.items() if host not in sick}
    unheard = [host for host in coordinator.held() if run.terms.upgraded and host not in present]
    theirs = [{"host": host, "what": UNHEARD} for host in unheard]
    theirs += [{"host": one.host, "what": what} for one in coordinator.members for what in one.pending]
    return {
        "phase": phase,
        **coordinator.window.describe(fit if is_open else present, is_open=is_open),
        "members": members,
        **common_state(
            config, "torch", run.epoch, coordinator.expired or run.error, coordinator.members.refusals
        ),
        "run": run.number,
        "cancelled": run.terms.cancelled,
        "age_secs": round(coordinator.clock() - coordinator.started_at, 3),
        "cohort": [
            {"host": peer.host, "ranks": run.ranks_of(peer.host), "fate": peer.fate} for peer in run.cohort
        ],
        "absent": [host for host in config.rules.roster if host not in present],
        "unheard": unheard,
        "gpu_faults": sick.of([*present, *config.rules.roster, *(peer.host for peer in run.cohort)]),
        "copy_faults": {one.host: one.copy_fault for one in coordinator.members if one.copy_fault},
        "failures": run.failures,
        "max_tries": config.max_tries,
        "traceback": run.traceback or None,
        "runs": coordinator.ended_runs,
        "history": coordinator.history.runs,
        "pending": theirs + [one for one in pending_here(config) if one not in theirs],
    }


def main(settings: Settings) -> None:
    config = CohortConfig.parse(settings)
    _, listening = open_port(config)
    clock.run(_serve(config, listening))


async def _serve(config: CohortConfig, listening: socket.socket) -> None:
    coordinator = Coordinator(config, clock.now)
    log_start(config, f". Run {coordinator.run.number} is {coordinator.phase}.")
    watch = Watch(coordinator)
    listener = Listener(config, build_app(coordinator, watch))
    await asyncio.gather(listener.serve(listening), _tick(coordinator), watch.run())


async def _tick(coordinator: Coordinator) -> None:
    while True:
        coordinator.advance()
        await asyncio.sleep(TICK)


def build_app(coordinator: Coordinator, watch: Watch) -> FastAPI:
    config, members = coordinator.config, coordinator.members

    def state(request: Request) -> State:
        """A script may print anything, so its output is only for those who hold the cluster's credentials."""
        hang = watch.describe()
        silent = {
            "traceback": None,
            "copy_faults": {one.host: "No checkpoint is being copied." for one in members if one.copy_fault},
            "runs": [{**run, "lines": []} for run in coordinator.ended_runs],
            "history": [{**run, "source": "", "args": [], "folder": ""} for run in coordinator.history.runs],
            "hang": hang and {**hang, "stacks": None},
        }
        return describe(coordinator) | ({"hang": hang} if caller_of(request).role else silent)

    async def admit(node: Message, origin: str) -> HostMember:
        return await members.admit(node, origin, coordinator.held)

    def hear(member: HostMember, message: Message) -> None:
        members.hear(member, message)
        if members.connected.get(member.host) is member and member.accepted:
            watch.hear(member, message)
        if message["type"] in ("report", "stopping"):  # it may leave at once, to take up a new release
            coordinator.advance()

    commands: dict[str, Callable[[], None]] = {
        "/start": coordinator.start,
        "/start/again": lambda: coordinator.start(again=True),
        "/reopen": lambda: coordinator.start(reopen=True),
    }
    admission = Admission(
        config, members.refusals, "host", admit, hear, members.remove, config.rules.open_admission
    )
    app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refused})
    app.include_router(control_routes(admission, state, commands, ("/", "/state.json")))
    app.include_router(run_routes(coordinator, watch))
    app.include_router(Submissions(coordinator, watch.questions).router)

    @app.get("/metrics")
    async def figures(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(_Figures(coordinator, watch)), media_type=media_type)

    return app


class _Figures(Collector):
    def __init__(self, coordinator: Coordinator, watch: Watch) -> None:
        self._coordinator, self._watch = coordinator, watch

    def collect(self) -> Iterator[Metric]:
        yield from gpu_figures(describe(self._coordinator)["gpu_faults"])
        yield GaugeMetricFamily("flodl_run_hung", "1 while the run hangs.", int(bool(self._watch.describe())))


async def _refused(request: Request, refusal: Refusal) -> Response:
    finding = refusal.findings[0]
    status = 401 if finding.code == "no-credentials" else 409
    return JSONResponse({**refusal_body(refusal), "error": finding.cause}, status)
