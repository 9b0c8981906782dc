"""A link's tensors from GPU to GPU. It is tried once gloo has joined the ends, which stays if it fails."""

from __future__ import annotations

import os
import threading
import time
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from flodl_modules.module_utils.probe.network import interfaces

from ..process import log
from ..protocol import LINK_TIMEOUT, printable

SWITCH = "FLODL_NCCL"
_SETTINGS = {  # a neighbour that fails must cost an epoch, not this process and its weights
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(int(LINK_TIMEOUT * 0.7)),
}
_failed: set[str] = set()  # the neighbours' GPUs that are not tried again, so that forming stays quick


class Channel:
    def __init__(self, store: Store, rank: int, device: torch.device, ip: str) -> None:
        os.environ.update(_SETTINGS)
        for name, address in interfaces():
            if address == ip:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        nccl: Any = torch.distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timedelta(days=1)  # `move` keeps the time
        options.config.blocking = 0  # or connecting could not be given up
        self.device, self._rank = device, rank
        self._group = nccl(PrefixStore("nccl", store), rank, 2, options)
        weakref.finalize(self, self._group.abort)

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


def identity(device: torch.device) -> str:
    """Empty where NCCL has no GPU to drive."""
    if device.type != "cuda" or os.environ.get(SWITCH) == "0":
        return ""
    return str(torch.cuda.get_device_properties(device).uuid) if torch.distributed.is_nccl_available() else ""


def agree(
    store: Store, rank: int, device: torch.device, ip: str, abandoned: threading.Event
) -> Channel | None:
    """Both ends get a channel, or neither does. NCCL refuses two ends on one GPU."""

    def exchange(topic: str, own: str) -> str:
        store.set(f"{topic}-{rank}", f"={own}")
        return store.get(f"{topic}-{1 - rank}").decode()[1:] if own else ""

    own = identity(device)
    other = exchange("gpu", own)
    if other in ("", own) or not exchange("willing", "" if other in _failed else "yes"):
        return None
    try:
        channel = Channel(store, rank, device, ip)
        channel.move(torch.zeros(1, device=device), LINK_TIMEOUT / 5, abandoned)
    except RuntimeError as error:
        log.info("NCCL does not reach the neighbour (%s), so gloo is used.", printable(error, 200))
        channel = None
        if not abandoned.is_set():
            _failed.add(other)
    return channel if exchange("works", "yes" if channel else "") else None
