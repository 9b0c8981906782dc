"""Tensors between neighbouring stages: a group of two for each link and epoch, in gloo or NCCL."""

from __future__ import annotations

import re
import socket
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import PrefixStore, ProcessGroupGloo, Store, TCPStore  # type: ignore[attr-defined]

from flodl_modules.module_utils.address import join_address

from ..protocol import LINK_TIMEOUT, printable
from . import nccl

_FORMING = timedelta(seconds=LINK_TIMEOUT)
_SENDER, _RECEIVER = 0, 1


class LinkDown(Exception):
    def __init__(self, side: str, why: object) -> None:
        self.side = side
        text = re.sub(r"\[[^\] ]*:\d+\] ", "", str(why).partition("\n")[0])  # gloo cites its source files
        if text.startswith("wait timeout"):  # the store's words, followed by the link's key
            text = f"the other end did not arrive in {LINK_TIMEOUT:g} s"
        super().__init__(printable(text.partition(". ")[0], 200))


@dataclass(frozen=True)
class Terms:
    key: str
    patience: float  # seconds
    device: torch.device  # where this end's tensors are
    abandoned: threading.Event


class Link:
    def __init__(self, store: Store, rank: int, ip: str, terms: Terms) -> None:
        store, self._terms = PrefixStore(terms.key, store), terms
        self._channel: nccl.Channel | None = None
        self._side = "downstream" if rank == _SENDER else "upstream"
        self._peer = 1 - rank
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = _FORMING, 1
        options._devices = [gloo.create_device(hostname=ip, lazy_init=False)]  # this address alone
        self._group = gloo(store, rank, 2, options)
        self._patience = _FORMING
        self._move(self._group.send if rank == _SENDER else self._group.recv, torch.zeros(1))  # a trial
        self._patience = timedelta(seconds=terms.patience)
        self._channel = nccl.agree(store, rank, terms.device, ip, terms.abandoned)

    def send(self, tensor: torch.Tensor) -> None:
        self._move(self._group.send, (tensor if self._channel else tensor.cpu()).contiguous())

    def receive(self, *shape: int) -> torch.Tensor:
        """Call only when data is on its way: a wait cannot be cancelled, and its timeout ends the link."""
        tensor = torch.empty(
            shape, dtype=torch.float32, device=self._terms.device if self._channel else "cpu"
        )
        self._move(self._group.recv, tensor)
        return tensor

    def _move(self, operation: Any, tensor: torch.Tensor) -> None:
        try:
            if self._channel:
                self._channel.move(tensor.to(self._terms.device), self._terms.patience, self._terms.abandoned)
            else:
                operation([tensor], self._peer, 0).wait(self._patience)
        except RuntimeError as error:
            raise LinkDown(self._side, error) from None


class Rendezvous:
    """The two ends of a link find each other in the store on the receiving node's port."""

    def __init__(self, ip: str, listener: socket.socket) -> None:
        self._ip, self._port = ip, listener.getsockname()[1]
        # Left to itself, TCPStore listens on every interface.
        self._server = TCPStore(
            ip, self._port, None, True, _FORMING, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def accept(self, terms: Terms) -> Link:
        try:
            return Link(_store_at(self._ip, self._port), _RECEIVER, self._ip, terms)
        except RuntimeError as error:
            raise LinkDown("upstream", error) from None

    def connect(self, ip: str, port: int, terms: Terms) -> Link:
        try:
            # TCPStore would retry in silence; a plain connection says what is wrong.
            socket.create_connection((ip, port), LINK_TIMEOUT / 2).close()
            return Link(_store_at(ip, port), _SENDER, self._ip, terms)
        except OSError as error:
            why = f"cannot connect to {join_address(ip, port)}: {error.strerror or error}"
            raise LinkDown("downstream", why) from None
        except RuntimeError as error:
            raise LinkDown("downstream", error) from None


def _store_at(ip: str, port: int) -> Store:
    """A connection of the link's own: an abandoned epoch may still be waiting on the last one."""
    return TCPStore(ip, port, None, False, _FORMING, wait_for_workers=False)
