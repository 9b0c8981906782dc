"""A connected node: the check of its hello, the layers assigned to it, and what it has reported."""

from __future__ import annotations

import time
from dataclasses import dataclass

from flodl_modules.module_utils.base.findings import Finding, refuse
from flodl_modules.module_utils.model.precision import Precision, parse_precision

from ...control import clock
from ...control.admission import REDEPLOY, bad_hello
from ...control.membership import Member
from ...protocol import LOADING_SILENCE_LIMIT, Message, Offer, Range, Vitals, printable
from .assignment import span
from .config import PipelineConfig

_TEXTS = ("instance", "release", "addr", "host", "ip", "device")
_FIELDS = {
    **dict.fromkeys((*_TEXTS, "precision", "signature"), str),
    **dict.fromkeys(("port", "context", "max_requests"), int),
    "layers": list,
}
_SMOOTHING = 0.1  # the weight of the latest step in a node's mean times


@dataclass(frozen=True)
class StageHello:
    """What a node says of itself when it connects."""

    instance: str
    release: str
    addr: str
    host: str
    ip: str
    precision: Precision
    device: str
    port: int
    layers: Range | None  # those that a deploy planned it for


def check_hello(config: PipelineConfig, node: Message) -> StageHello:
    """Refuse a node that does not match the plan. It may dial again: a deploy restarts either end first."""
    if any(type(node.get(key)) is not kind for key, kind in _FIELDS.items()):
        raise bad_hello("sent an incomplete hello")
    addr, planned = printable(node["addr"]), config.planned(node["addr"])
    if planned is None and (node["layers"] or not config.discovers):
        known = ", ".join(stage.addr for stage in config.stages)
        fix = REDEPLOY if node["layers"] else "Set cluster.controller.join.discovery, and deploy again."
        raise refuse("unknown-node", f"{addr} is not in the controller's plan ({known}).", fix)
    if node["signature"] != config.signature:
        cause = (
            f"{addr} has a model with signature {printable(node['signature'])}; "
            f"the controller serves {config.model_name}, signature {config.signature}."
        )
        raise refuse("wrong-model", cause, REDEPLOY)
    if planned and tuple(node["layers"]) != planned.layers:
        theirs = printable(":".join(map(str, node["layers"]))) or "none"
        cause = f"{addr} has layers {theirs}; the plan gives it {span(planned.layers)}."
        raise refuse("wrong-layers", cause, REDEPLOY)
    if node["context"] < config.context or node["max_requests"] < config.max_requests:
        cause = (
            f"{addr} has room for {node['max_requests']} requests of {node['context']} tokens; "
            f"the controller runs {config.max_requests} of {config.context}."
        )
        raise refuse("wrong-capacity", cause, REDEPLOY)
    precision = parse_precision(node["precision"])
    texts = {name: printable(node[name], 300) for name in _TEXTS}
    return StageHello(**texts, precision=precision, port=node["port"], layers=tuple(node["layers"]) or None)


@dataclass
class StepTimes:
    """How a node's steps have gone of late."""

    steps: int = 0
    busy_seconds: float = 0.0
    step_ms: float | None = None
    hop_ms: float | None = None

    def note(self, seconds: float, hop: float | None) -> None:
        self.steps += 1
        self.busy_seconds += seconds
        self.step_ms = _blend(self.step_ms, seconds * 1000)
        if hop is not None:
            self.hop_ms = _blend(self.hop_ms, hop * 1000)


def _blend(mean: float | None, value: float) -> float:
    return value if mean is None else mean + _SMOOTHING * (value - mean)


class StageMember(Member):
    """An admitted node: the layers assigned to it, and what it has reported."""

    def __init__(self, hello: StageHello, heartbeat: float, steady_at: float) -> None:
        super().__init__(hello.addr, hello.instance)
        self.hello = hello
        self.addr = hello.addr
        self.heartbeat = heartbeat
        self.steady_at = steady_at  # from when it may take another's place
        self.assigned: Range | None = None
        self.joined_at: float | None = None  # when it had first loaded
        self.gpus: list[str] = []
        self.kernel: str | None = None
        self.draft: str | None = None  # the name of the draft model that it has loaded
        self.no_draft: str | None = None  # or why it could not
        self.blocks = 0  # in its KV cache
        self.chunk = 0  # the most positions in a step
        self.offer: Offer | None = None
        self.fault: Finding | None = None  # why its process is about to end
        self.vitals = Vitals()
        self.vitals_at = 0.0
        self.times = StepTimes()
        self._loaded: Range | None = None
        self._orders = 0

    @property
    def loaded(self) -> bool:
        return self._loaded is not None

    @property
    def steady(self) -> bool:
        return clock.now() >= self.steady_at

    @property
    def silence_limit(self) -> float:
        return self.heartbeat if self.joined_at else max(self.heartbeat, LOADING_SILENCE_LIMIT)

    def assign(self, layers: Range | None, draft: Message | None = None) -> None:
        if layers and layers != self.assigned:
            self.assigned, self._loaded = layers, None
            self._orders += 1
            self.send("assign", layers=layers, order=self._orders, draft=draft)

    def mark_loaded(self, message: Message) -> None:
        """A node answers every order, and only its answer to the last one counts."""
        if message["order"] == self._orders:
            self.blocks, self.chunk = int(message["blocks"]), int(message["chunk"])
            self._loaded, self.joined_at = self.assigned, self.joined_at or time.monotonic()
            self.gpus = [printable(name) for name in message["gpus"]]
            self.kernel = printable(message["kernel"], 200)
            self.draft, self.no_draft = (
                printable(message[key], 400) if message.get(key) else None for key in ("draft", "no_draft")
            )
