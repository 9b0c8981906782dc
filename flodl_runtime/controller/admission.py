"""Whether a hello is that of a node in the plan."""

from __future__ import annotations

from dataclasses import dataclass

from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.module_utils.proof import verify

from ..protocol import VERSION, Message, printable
from .config import ControllerConfig

_REDEPLOY = "Run `fdl-deploy up` without --limit, so that every host has the same plan."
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


def bad_hello(why: str) -> Refusal:
    return refuse("bad-hello", f"A connection to /join {why}.", "Only a stage should dial that route.")


def claimed_addr(message: Message) -> str | None:
    node = message.get("node")
    return printable(node["addr"]) if isinstance(node, dict) and isinstance(node.get("addr"), str) else None


def check_hello(config: ControllerConfig, challenge: str, message: Message) -> Hello:
    """Until the token is proved, a refusal tells nothing that state.json does not."""
    node, addr = message.get("node"), claimed_addr(message)
    if message["type"] != "hello" or not isinstance(node, dict) or addr is None:
        raise bad_hello("sent something other than a hello")
    if node.get("version") != VERSION:
        cause = f"{addr} speaks protocol version {printable(node.get('version'))}, the controller {VERSION}."
        raise refuse("wrong-version", cause, _REDEPLOY, permanent=True)
    if node.get("cluster") != config.cluster:
        raise refuse(
            "wrong-cluster",
            f"{addr} belongs to cluster {printable(node.get('cluster'))}, "
            f"but port {config.port} is the controller of {config.cluster}.",
            "Give each cluster its own deploy.port.",
            permanent=True,
        )
    if not verify(message.get("proof"), config.token, "node", challenge, message.get("nonce"), node):
        raise refuse(
            "wrong-token",
            f"{addr} has a different token from the controller of {config.cluster}.",
            "Run `fdl-deploy up` without --limit, so that every host has the same token.",
            permanent=True,
        )
    if any(type(node.get(key)) is not kind for key, kind in _FIELDS.items()):
        raise bad_hello("sent an incomplete hello")
    _check_plan(config, addr, node)
    names = ("instance", "release", "addr", "host", "ip", "port", "precision", "device", "seed")
    return Hello(**{name: node.get(name) for name in names})  # type: ignore[arg-type]


def _check_plan(config: ControllerConfig, addr: str, node: Message) -> None:
    """These may pass: during a deploy, a node can start before or after its controller."""
    planned = next((stage for stage in config.stages if stage.addr == node["addr"]), None)
    if planned is None:
        known = ", ".join(stage.addr for stage in config.stages)
        raise refuse("unknown-node", f"{addr} is not in the controller's plan ({known}).", _REDEPLOY)
    if node["signature"] != config.signature:
        cause = (
            f"{addr} has a model with signature {printable(node['signature'])}; "
            f"the controller serves {config.model_name}, signature {config.signature}."
        )
        raise refuse("wrong-model", cause, _REDEPLOY)
    if tuple(node["layers"]) != planned.layers:
        span = printable(":".join(map(str, node["layers"])))
        raise refuse(
            "wrong-layers", f"{addr} has layers {span}; the plan gives it {planned.span}.", _REDEPLOY
        )
    if node["context"] < config.context or node["max_requests"] < config.max_requests:
        cause = (
            f"{addr} has room for {node['max_requests']} requests of {node['context']} tokens; "
            f"the controller runs {config.max_requests} of {config.context}."
        )
        raise refuse("wrong-capacity", cause, _REDEPLOY)
