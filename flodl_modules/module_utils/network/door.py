"""How a host that the hub has never met reaches it, without one packet outside WireGuard.

WireGuard answers only keys that it knows. So the hub keeps a second interface, whose own key and whose
guests' keys all derive from the token. A newcomer takes one of those places at random, for one request.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import random
import time
from typing import Iterator

from ..base.address import join_address
from ..base.proof import prove
from .device import Device, public_key
from .settings import NetworkSettings

PLACES = range(2, 66)  # positions in the door's subnet; two guests in one place both try again
HUB = 1
STAY = 8.0  # seconds


@functools.lru_cache(maxsize=None)
def _stretched(secret: str, cluster: str) -> str:
    """Slow on purpose: a WireGuard handshake shows whether a guess at either end's public key is right."""
    salt = f"flodl-deploy/door/1/{cluster}".encode()
    return hashlib.scrypt(secret.encode(), salt=salt, n=1 << 15, r=8, p=1, maxmem=64 << 20).hex()


@functools.lru_cache(maxsize=None)
def _keys(secret: str, cluster: str, place: int) -> tuple[str, str]:
    seed = prove(_stretched(secret, cluster), "door", place)
    private = base64.b64encode(bytes.fromhex(seed)).decode()
    return private, public_key(private)


def keep_open(settings: NetworkSettings, secret: str) -> str:
    """The hub's side. Returns its address there."""
    device, addresses = Device(settings.names.door), settings.door_network
    own = _keys(secret, settings.cluster, HUB)
    peers = device.ensure(own, settings.door_port, f"{addresses[HUB]}/{addresses.prefixlen}", settings.mtu)
    guests = {_keys(secret, settings.cluster, place)[1]: f"{addresses[place]}/32" for place in PLACES}
    # WireGuard would call a guest that has left for minutes, and refuse the next if its clock is behind.
    left = {key for key, peer in peers.items() if peer.greeted and abs(time.time() - peer.greeted) > STAY}
    for key in (peers.keys() - guests.keys()) | left:
        device.drop_peer(key)
    for key in guests.keys() - (peers.keys() - left):
        device.set_peer(key, routes=guests[key])
    return str(addresses[HUB])


@contextlib.contextmanager
def connect(settings: NetworkSettings, secret: str, hub_ip: str) -> Iterator[str]:
    """A guest's side. Gives the hub's address, for the length of the block."""
    device, addresses, place = Device(settings.names.door), settings.door_network, random.choice(PLACES)
    try:
        own = _keys(secret, settings.cluster, place)
        device.ensure(own, 0, f"{addresses[place]}/{addresses.prefixlen}", settings.mtu)
        device.set_peer(
            _keys(secret, settings.cluster, HUB)[1],
            routes=f"{addresses[HUB]}/32",
            endpoint=join_address(hub_ip, settings.door_port),
        )
        yield str(addresses[HUB])
    finally:
        device.remove()
