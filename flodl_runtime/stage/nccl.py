"""A link's tensors from GPU to GPU. It is tried once TLS has joined the ends, which stays if it fails."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch.distributed import HashStore, Store  # type: ignore[attr-defined]

from flodl_modules.module_utils.base.address import is_loopback
from flodl_modules.module_utils.system.interfaces import interfaces

from ..process import log, spawn
from ..protocol import LINK_TIMEOUT, printable

SWITCH = "FLODL_NCCL"
_SETTINGS = {  # a neighbour that fails must cost an epoch, not this process and its weights
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(int(LINK_TIMEOUT * 0.7)),
}
_failed: set[str] = set()  # the neighbours' GPUs that are not tried again, so that forming stays quick

Exchange = Callable[[Any], Any]  # sends a JSON value to the other end, and returns that end's


class Channel:
    def __init__(self, store: Store, rank: int, device: torch.device, ip: str) -> None:
        os.environ.update(settings_for(ip))
        nccl: Any = torch.distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timedelta(days=1)  # `move` keeps the time
        options.config.blocking = 0  # or connecting could not be given up
        self.device, self._rank = device, rank
        self._group = nccl(store, rank, 2, options)
        self.close = weakref.finalize(self, self._group.abort)  # or a receive would spin on the card for ever

    def move(self, tensor: torch.Tensor, seconds: float, abandoned: threading.Event) -> None:
        """Rank 0 sends, and rank 1 receives. It polls, as a wait on the GPU cannot be ended."""
        work = (self._group.recv if self._rank else self._group.send)([tensor], 1 - self._rank, 0)
        began = time.monotonic()
        while not work.is_completed():
            waited = time.monotonic() - began
            if waited > seconds or abandoned.is_set():
                raise RuntimeError(f"NCCL moved nothing in {waited:.0f} s")
            time.sleep(min(waited / 50, 0.01))
        work.wait()  # raises what went wrong


def settings_for(ip: str) -> dict[str, str]:
    """NCCL's variables. On loopback they win over the user's, as nothing else is allowed there."""
    if is_loopback(ip):
        return {**_SETTINGS, "NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}
    own = next((f"={name}" for name, address in interfaces() if address == ip), "")
    return {**_SETTINGS, "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", own)}


def identity(device: torch.device) -> str:
    """The GPU's UUID, or nothing where NCCL cannot be used with it."""
    if device.type != "cuda" or os.environ.get(SWITCH) == "0":
        return ""
    return str(torch.cuda.get_device_properties(device).uuid) if torch.distributed.is_nccl_available() else ""


def agree(
    exchange: Exchange, rank: int, device: torch.device, ip: str | None, abandoned: threading.Event
) -> Channel | None:
    """Both ends get a channel, or neither does. NCCL refuses two ends on one GPU.

    `ip` is where NCCL may listen, which it does with no authentication; None rules it out.
    """
    own = identity(device) if ip else ""
    other = exchange(own)
    if not (ip and own) or other in ("", own):
        return None
    willing = other not in _failed
    if not (exchange(willing) and willing):
        return None
    store, made = HashStore(), []
    store.set_timeout(timedelta(seconds=LINK_TIMEOUT / 2))

    def attempt() -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                channel = Channel(store, rank, device, ip)
                on_failure.callback(channel.close)
                channel.move(torch.zeros(1, device=device), LINK_TIMEOUT / 5, abandoned)
                on_failure.pop_all()
            made.append(channel)
        except RuntimeError as error:
            log.info("NCCL does not reach the neighbour (%s), so TLS is used.", printable(error, 200))
            if not abandoned.is_set():
                _failed.add(other)

    _mirror(store, exchange, spawn("nccl", attempt), abandoned)
    return made[0] if exchange(bool(made)) and made else None


def _mirror(store: Store, exchange: Exchange, user: threading.Thread, abandoned: threading.Event) -> None:
    """Keep both ends' stores alike until their users have ended, so that no store listens on a port."""
    while not abandoned.is_set():
        user.join(0.01)
        busy, own = user.is_alive(), {key: store.get(key).hex() for key in store.list_keys()}
        also_busy, theirs = exchange([busy, own])
        for key in theirs.keys() - own.keys():
            store.set(key, bytes.fromhex(theirs[key]))  # type: ignore[arg-type]
        if not (busy or also_busy):
            return
    raise RuntimeError("the epoch ended")
