"""Whether a hello is that of a node in the plan."""

from __future__ import annotations

from dataclasses import dataclass

from flodl_modules.module_utils.findings import refuse

from ..handshake import REDEPLOY, check_fields
from ..protocol import Message, printable
from .config import ControllerConfig

_FIELDS = {
    **dict.fromkeys(("instance", "release", "addr", "host", "ip", "signature", "precision", "device"), str),
    **dict.fromkeys(("port", "context", "max_requests"), int),
    "layers": list,
}


@dataclass(frozen=True)
class Hello:
    instance: str
    release: str
    addr: str
    host: str
    ip: str
    port: int
    precision: str
    device: str
    seed: int | None


def check_hello(config: ControllerConfig, node: Message) -> Hello:
    """`node` is from a hello that has proved the token."""
    check_fields(node, _FIELDS)
    _check_plan(config, printable(node["addr"]), node)
    names = ("instance", "release", "addr", "host", "ip", "port", "precision", "device", "seed")
    return Hello(**{name: node.get(name) for name in names})  # type: ignore[arg-type]


def _check_plan(config: ControllerConfig, addr: str, node: Message) -> None:
    """These may pass: during a deploy, a node can start before or after its controller."""
    planned = next((stage for stage in config.stages if stage.addr == node["addr"]), None)
    if planned is None:
        known = ", ".join(stage.addr for stage in config.stages)
        raise refuse("unknown-node", f"{addr} is not in the controller's plan ({known}).", REDEPLOY)
    if node["signature"] != config.signature:
        cause = (
            f"{addr} has a model with signature {printable(node['signature'])}; "
            f"the controller serves {config.model_name}, signature {config.signature}."
        )
        raise refuse("wrong-model", cause, REDEPLOY)
    if tuple(node["layers"]) != planned.layers:
        span = printable(":".join(map(str, node["layers"])))
        raise refuse("wrong-layers", f"{addr} has layers {span}; the plan gives it {planned.span}.", REDEPLOY)
    if node["context"] < config.context or node["max_requests"] < config.max_requests:
        cause = (
            f"{addr} has room for {node['max_requests']} requests of {node['context']} tokens; "
            f"the controller runs {config.max_requests} of {config.context}."
        )
        raise refuse("wrong-capacity", cause, REDEPLOY)
