"""What the hub and a spoke share: their keys and state, enrolment, and the messages of a lease.

WireGuard answers only keys that it knows. So the hub keeps a second interface for enrolment, on which every
key derives from the token. A new host takes one of its slots at random, for one request.

Both ends prove the secret, although WireGuard carries the messages: any local user can open these sockets.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import logging
import random
import socket
import threading
import time
from pathlib import Path
from typing import Any, Callable, ClassVar, Iterator, Mapping

from ..base.address import join_address
from ..base.files import write_json
from ..base.findings import Refusal, refuse
from ..base.proof import new_nonce, prove, verify
from .device import Device, Peer, public_key, tool
from .settings import FORMAT, NetworkSettings, read_record

SLOTS = range(2, 66)  # positions in the enrolment subnet; two hosts in one slot both try again
HUB = 1
SLOT_SECONDS = 8.0  # after a handshake, until the slot is cleared for the next host
TIME_LIMIT = 6.0  # for each line; time for a second handshake
MAX_REQUEST = 4096
MAX_REPLY = 1 << 20

log = logging.getLogger("network")


class Role:
    """What `Hub` and `Spoke` have in common: this host's keys, its interface and its stored state."""

    STORED: ClassVar[Any]  # the shape of what it stores

    def __init__(self, settings: NetworkSettings, secret: str) -> None:
        self.settings, self.secret = settings, secret
        self.keys = own_keys(settings.names.folder)
        self.device = Device(settings.names.interface)
        self.lock = threading.Lock()
        self._file = settings.names.folder / "state.json"
        record = read_record(self._file, {"key": str, "state": self.STORED})
        self.stored = record.get("state") if record.get("key") == self.keys[1] else None

    def reconcile(self, tick: int) -> dict[str, Any]:
        """Bring the interface in line. Called every second; returns the status."""
        raise NotImplementedError

    def bring_up(self, address: str) -> Mapping[str, Peer]:
        settings = self.settings
        return self.device.ensure(
            self.keys, settings.port, f"{address}/{settings.network.prefixlen}", settings.mtu
        )

    def store(self, state: Any) -> None:
        if state != self.stored:
            self.stored = state
            try:
                write_json(self._file, {"format": FORMAT, "key": self.keys[1], "state": state}, 0o600)
            except OSError as error:  # a full disk must not stop the tunnel
                log.warning("cannot write %s: %s", self._file, error.strerror)


def own_keys(folder: Path) -> tuple[str, str]:
    """Made here, and only ever given to `wg`. A copy of this disk on another machine makes its own."""
    identity = Path("/etc/machine-id")
    machine = identity.read_text().strip() if identity.exists() else ""
    record = read_record(folder / "key.json", {"machine": str, "private": str})
    if record.get("machine") != machine:
        record = {"format": FORMAT, "machine": machine, "private": tool("wg", "genkey").strip()}
        write_json(folder / "key.json", record, 0o600)
    return record["private"], public_key(record["private"])


def spawn(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


@functools.lru_cache(maxsize=None)
def _stretched(secret: str, cluster: str) -> str:
    """Slow on purpose: a WireGuard handshake shows whether a guess at either end's public key is right."""
    salt = f"flodl-deploy/door/1/{cluster}".encode()  # "door" is enrolment; the word is part of the protocol
    return hashlib.scrypt(secret.encode(), salt=salt, n=1 << 15, r=8, p=1, maxmem=64 << 20).hex()


@functools.lru_cache(maxsize=None)
def _keys(secret: str, cluster: str, slot: int) -> tuple[str, str]:
    seed = prove(_stretched(secret, cluster), "door", slot)
    private = base64.b64encode(bytes.fromhex(seed)).decode()
    return private, public_key(private)


def ensure_enrolment(settings: NetworkSettings, secret: str) -> str:
    """Keep the hub's enrolment interface up, with a peer for each slot. Returns the hub's address there."""
    device, addresses = Device(settings.names.enrolment), settings.enrolment_network
    own = _keys(secret, settings.cluster, HUB)
    peers = device.ensure(
        own, settings.enrolment_port, f"{addresses[HUB]}/{addresses.prefixlen}", settings.mtu
    )
    slots = {_keys(secret, settings.cluster, slot)[1]: f"{addresses[slot]}/32" for slot in SLOTS}
    # WireGuard would call a host that has left for minutes, and refuse the next if its clock is behind.
    used = {key: peer.last_handshake for key, peer in peers.items() if peer.last_handshake}
    left = {key for key, when in used.items() if abs(time.time() - when) > SLOT_SECONDS}
    for key in (peers.keys() - slots.keys()) | left:
        device.drop_peer(key)
    for key in slots.keys() - (peers.keys() - left):
        device.set_peer(key, routes=slots[key])
    return str(addresses[HUB])


@contextlib.contextmanager
def connect(settings: NetworkSettings, secret: str, hub_ip: str) -> Iterator[str]:
    """Bring up a new host's enrolment interface for the length of the block. Gives the hub's address."""
    device, addresses = Device(settings.names.enrolment), settings.enrolment_network
    slot = random.choice(SLOTS)
    try:
        own = _keys(secret, settings.cluster, slot)
        device.ensure(own, 0, f"{addresses[slot]}/{addresses.prefixlen}", settings.mtu)
        device.set_peer(
            _keys(secret, settings.cluster, HUB)[1],
            routes=f"{addresses[HUB]}/32",
            endpoint=join_address(hub_ip, settings.enrolment_port),
        )
        yield str(addresses[HUB])
    finally:
        device.remove()


def _send(stream: socket.socket, **message: Any) -> None:
    stream.settimeout(TIME_LIMIT)
    stream.sendall(json.dumps({"format": FORMAT, **message}).encode() + b"\n")


def _receive(stream: socket.socket, limit: int) -> dict[str, Any]:
    line, deadline = b"", time.monotonic() + TIME_LIMIT
    while not line.endswith(b"\n"):
        stream.settimeout(max(deadline - time.monotonic(), 0.001))
        block = stream.recv(min(1 << 16, limit - len(line)))
        if not block:
            raise ConnectionError("the message broke off, or is too long")
        line += block
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict) and message.get("format") == FORMAT:
            return message
    raise ConnectionError("the other end is not a network service of this version")


def _other_token() -> Refusal:
    cause = "This host and the controller's host hold different tokens."
    return refuse("wrong-token", cause, "Deploy both with the cluster's token.")


def ask(stream: socket.socket, secret: str, request: Any) -> Any:
    challenge, nonce = _receive(stream, MAX_REQUEST).get("nonce"), new_nonce()
    _send(stream, request=request, nonce=nonce, proof=prove(secret, "spoke", challenge, nonce, request))
    message = _receive(stream, MAX_REPLY)
    reply: Any = message.get("reply")
    if not verify(message.get("proof"), secret, "hub", challenge, nonce, reply):
        raise _other_token()
    if "refusal" in reply:
        raise Refusal.from_json(reply["refusal"])
    return reply


def answer(stream: socket.socket, secret: str, serve: Callable[[Any], Any]) -> None:
    challenge = new_nonce()
    _send(stream, nonce=challenge)
    message = _receive(stream, MAX_REQUEST)
    nonce, request = message.get("nonce"), message.get("request")
    if not verify(message.get("proof"), secret, "spoke", challenge, nonce, request):
        _send(stream)
        raise _other_token()
    try:
        reply = serve(request)
    except Refusal as refusal:
        reply = {"refusal": refusal.to_json()}
    _send(stream, reply=reply, proof=prove(secret, "hub", challenge, nonce, reply))
