"""Whether a spoke talks to another directly, or through the hub.

The hub's peer holds the whole subnet, so relaying needs nothing. Another spoke starts as a peer that holds no
address. Its handshake succeeds at both ends or at neither, and each end then gives it its address. From there
on full-size echoes watch the path, and their silence takes the address back.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

from ..base.address import join_address
from .device import Device, Peer
from .role import log

# In ticks of about a second. A starved process counts none, so it blames no path.
TRIAL = 10  # for each of a peer's addresses
ECHO_EVERY = 2
SILENCE = 8
REST = 10
LONG_REST = 600  # for a path that carries handshakes and no data

Member = Mapping[str, Any]


def may_meet(one: Member, other: Member) -> bool:
    """Two hosts behind NAT may share a LAN. One alone behind it cannot be dialled, so it is relayed."""
    return bool(one["nat"] == other["nat"] or one["seen_at"] == other["seen_at"])


@dataclass
class _Path:
    since: int  # the tick of the last echo, or of the start of its trial
    echoed: bool = False
    attempt: int = 0
    rests_until: int = 0


class Paths:
    def __init__(self, device: Device, port: int, call: Callable[[str], None]) -> None:
        """`call` asks a private address for an echo."""
        self._device, self._port, self._call = device, port, call
        self._paths: dict[str, _Path] = {}

    def tend(
        self, tick: int, own: str, members: Sequence[Member], peers: Mapping[str, Peer], echoes: set[str]
    ) -> dict[str, Any]:
        """`own` is this host's key, and `peers` leaves the hub out. Returns each other member's path."""
        me = next((one for one in members if one["key"] == own), None)
        others = {one["key"]: one for one in members if one is not me}
        tried = {key: one for key, one in others.items() if me and one["addresses"] and may_meet(me, one)}
        for key in peers.keys() - tried.keys():
            self._device.drop_peer(key)
        self._paths = {key: self._paths.get(key) or _Path(tick) for key in tried}
        direct = {
            key
            for key, one in tried.items()
            if self._step(tick, one, peers.get(key), one["address"] in echoes)
        }
        return {
            one["address"]: {"host": one["host"], "path": "direct" if key in direct else "relayed"}
            for key, one in others.items()
        }

    def _step(self, tick: int, member: Member, peer: Peer | None, echoed: bool) -> bool:
        key, route = member["key"], f"{member['address']}/32"
        path = self._paths[key]
        if peer is None or not (peer.greeted or peer.routes):
            if tick >= path.rests_until and (peer is None or tick - path.since >= TRIAL):
                address = member["addresses"][path.attempt % len(member["addresses"])]
                self._device.set_peer(key, endpoint=join_address(address, self._port), greet=True)
                path.since, path.attempt = tick, path.attempt + 1
            return False
        if peer.routes != route:
            self._device.set_peer(key, routes=route)
            path.since, path.echoed = tick, False
            log.info("%s is reached directly", member["host"])
        elif echoed:
            path.since, path.echoed = tick, True
        elif tick - path.since > SILENCE:
            self._device.drop_peer(key)
            self._paths[key] = _Path(tick, rests_until=tick + (REST if path.echoed else LONG_REST))
            log.info("%s has fallen silent, and is reached through the hub", member["host"])
            return False
        if tick % ECHO_EVERY == 0:
            self._call(member["address"])
        return True
