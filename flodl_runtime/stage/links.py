"""Tensors between neighbouring stages: one connection in mutual TLS for each link and epoch."""

from __future__ import annotations

import contextlib
import json
import queue
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from flodl_modules.module_utils.base.address import is_ours, join_address

from ..protocol import LINK_TIMEOUT, printable
from . import nccl
from .layers import DTYPES
from .listener import LinkListener, greeting

_LOOK_UP = 0.25  # seconds after which a wait sees whether its epoch has ended
_REDIAL_AFTER = 0.02


class LinkDown(Exception):
    def __init__(self, side: str, why: object) -> None:
        self.side = side
        super().__init__(printable(str(why).partition("\n")[0].partition(". ")[0], 200))


@dataclass(frozen=True)
class LinkSettings:
    key: str  # the controller tells it to the link's two ends alone
    patience: float  # seconds
    device: torch.device  # where this end's tensors are
    trusted_network: bool
    abandoned: threading.Event
    state_type: torch.dtype = torch.float32  # of what this end sends


class Link:
    """One end of a link. Both ends know each tensor's shape from the step, so only its bytes travel."""

    def __init__(self, stream: ssl.SSLSocket, side: str, settings: LinkSettings) -> None:
        self._stream, self._side, self._settings = stream, side, settings
        self._channel: nccl.Channel | None = None
        stream.settimeout(_LOOK_UP)
        with self._failing():
            own, other = stream.getsockname()[0], stream.getpeername()[0]
            ip = own if settings.trusted_network else "127.0.0.1" if is_ours(other) else None
            rank = 0 if side == "downstream" else 1
            names = {kind: name for name, kind in DTYPES.items()}
            self._received_type = DTYPES[self._exchange(names[settings.state_type])]
            self._channel = nccl.agree(self._exchange, rank, settings.device, ip, settings.abandoned)

    def send(self, tensor: torch.Tensor) -> None:
        with self._failing():
            if self._channel:
                tensor = tensor.to(self._settings.device).contiguous()
                self._channel.move(tensor, self._settings.patience, self._settings.abandoned)
            else:
                self._move(self._stream.send, _bytes_of(tensor.cpu().contiguous()), self._settings.patience)

    def receive(self, *shape: int) -> torch.Tensor:
        """Call only when data is on its way: the timeout ends the link."""
        device = self._settings.device if self._channel else "cpu"
        tensor = torch.empty(shape, dtype=self._received_type, device=device)
        with self._failing():
            if self._channel:
                self._channel.move(tensor, self._settings.patience, self._settings.abandoned)
            else:
                self._move(self._stream.recv_into, _bytes_of(tensor), self._settings.patience)
        return tensor

    def close(self) -> None:
        """Close the link, which also wakes a neighbour that waits on it."""
        self._stream.close()
        if self._channel:
            self._channel.close()

    def _exchange(self, value: Any) -> Any:
        """Send a JSON value, and return the one that the other end has sent meanwhile."""
        data = json.dumps(value).encode()
        self._move(self._stream.send, memoryview(len(data).to_bytes(4, "big") + data), LINK_TIMEOUT)
        return json.loads(self._read(int.from_bytes(self._read(4), "big")))

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        self._move(self._stream.recv_into, memoryview(data), LINK_TIMEOUT)
        return data

    def _move(self, operation: Callable[[memoryview], int], rest: memoryview, patience: float) -> None:
        waited = 0.0
        while rest:
            try:
                count = operation(rest)
            except TimeoutError as error:
                waited += _LOOK_UP
                if error.errno:  # the kernel's, which has given the connection up
                    raise
                if waited >= patience or self._settings.abandoned.is_set():
                    raise TimeoutError(f"nothing passed for {waited:.0f} s") from None
                continue
            if not count:
                raise ConnectionError("the other end closed the connection")
            rest, waited = rest[count:], 0.0

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            self.close()
            raise LinkDown(self._side, _reason(error)) from None


class Rendezvous:
    """Makes links: the sender dials the receiving node's port."""

    def __init__(self, listener: LinkListener, context: ssl.SSLContext) -> None:
        self._listener, self._context = listener, context

    def accept(self, settings: LinkSettings) -> Link:
        with self._listener.awaiting(settings.key) as arrivals:
            for _ in _while_forming(settings):
                with contextlib.suppress(queue.Empty):
                    stream = arrivals.get(timeout=_LOOK_UP)
                    break
            else:
                raise LinkDown("upstream", f"the other end did not arrive in {LINK_TIMEOUT:g} s")
        return Link(stream, "upstream", settings)

    def connect(self, ip: str, port: int, settings: LinkSettings) -> Link:
        """Dial the next stage again and again, as it accepts only once it has heard of the epoch."""
        place, why = join_address(ip, port), "the epoch ended"
        for _ in _while_forming(settings):
            try:
                plain = socket.create_connection((ip, port), LINK_TIMEOUT / 2)
            except OSError as error:
                raise LinkDown("downstream", f"cannot connect to {place}: {_reason(error)}") from None
            try:
                return self._greet(plain, settings)
            except ssl.SSLCertVerificationError:
                raise LinkDown("downstream", f"what answers at {place} does not hold the token") from None
            except (OSError, LinkDown) as error:
                why = _reason(error)
            time.sleep(_REDIAL_AFTER)
        raise LinkDown("downstream", f"{place} did not take the link in {LINK_TIMEOUT:g} s: {why}")

    def _greet(self, plain: socket.socket, settings: LinkSettings) -> Link:
        with plain, contextlib.ExitStack() as on_failure:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream = on_failure.enter_context(self._context.wrap_socket(plain, do_handshake_on_connect=False))
            stream.do_handshake()
            stream.sendall(greeting(settings.key))
            on_failure.pop_all()
        return Link(stream, "downstream", settings)


def _while_forming(settings: LinkSettings) -> Iterator[None]:
    deadline = time.monotonic() + LINK_TIMEOUT
    while time.monotonic() < deadline and not settings.abandoned.is_set():
        yield


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data.cast("B")


def _reason(error: Exception) -> str:
    if isinstance(error, ssl.SSLEOFError):
        return "the other end closed the connection"
    return str(getattr(error, "reason", None) or getattr(error, "strerror", None) or error)
