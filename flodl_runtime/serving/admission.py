"""Whether a hello is that of a node in the plan, or of one that may join without."""

from __future__ import annotations

from dataclasses import dataclass

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model.precision import Precision, parse_precision

from ..control.admission import REDEPLOY, check_fields
from ..protocol import Message, printable
from .assignment import Range, span
from .config import ControllerConfig

_TEXTS = ("instance", "release", "addr", "host", "ip", "device")
_FIELDS = {
    **dict.fromkeys((*_TEXTS, "precision", "signature"), str),
    **dict.fromkeys(("port", "context", "max_requests"), int),
    "layers": list,
}


@dataclass(frozen=True)
class StageHello:
    instance: str
    release: str
    addr: str
    host: str
    ip: str
    precision: Precision
    device: str
    port: int
    layers: Range | None  # those that a deploy planned it for


def check_hello(config: ControllerConfig, node: Message) -> StageHello:
    """`node` is from a hello that has proved the token."""
    check_fields(node, _FIELDS)
    _check_plan(config, printable(node["addr"]), node)
    precision = parse_precision(node["precision"])
    texts = {name: printable(node[name], 300) for name in _TEXTS}
    return StageHello(**texts, precision=precision, port=node["port"], layers=tuple(node["layers"]) or None)


def _check_plan(config: ControllerConfig, addr: str, node: Message) -> None:
    """These may pass: during a deploy, a node can start before or after its controller."""
    planned = config.planned(node["addr"])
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
