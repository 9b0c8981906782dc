"""A host's connection to its controller. A thread answers pings, whatever the host is busy with."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Iterator
from typing import Any

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection

from flodl_modules.module_utils.agent.recipe import Place, Recipe
from flodl_modules.module_utils.agent.tunnel import way_to_launcher
from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..links.connect import connect
from ..process import spawn
from ..protocol import SILENCE_LIMIT, Message, decode, encode

_BROKEN = (OSError, WebSocketException, ValueError, EOFError)


class ControllerLink:
    def __init__(self, connection: ClientConnection, place: str) -> None:
        self._connection, self._place = connection, place
        self._inbox: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()
        spawn("link", self._listen)

    def send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(*_BROKEN):  # `receive` will say so
            self._connection.send(encode(kind, **fields))

    def receive(self, timeout: float) -> Message | None:
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(message, Exception):
            raise _unreachable(self._place, message)
        return message

    def _listen(self) -> None:
        try:
            while True:
                message = decode(self._connection.recv(2 * SILENCE_LIMIT))
                if message["type"] == "ping":
                    self.send("pong")
                else:
                    self._inbox.put(message)
        except _BROKEN as error:
            self._inbox.put(error)


@contextlib.contextmanager
def linked(recipe: Recipe, place: Place, token: str, node: Message) -> Iterator[ControllerLink]:
    far = join_address(recipe.controller_host, recipe.controller_port)
    with way_to_launcher(recipe, place) as address, contextlib.ExitStack() as held:
        try:
            connection = held.enter_context(connect(address, token, node))
        except _BROKEN as error:
            raise _unreachable(far, error) from None
        yield ControllerLink(connection, far)


def _unreachable(place: str, error: Exception) -> Refusal:
    why = "it is silent" if isinstance(error, TimeoutError) else getattr(error, "strerror", None)
    cause = f"No controller answers at {place}: {why or 'the connection closed'}."
    return refuse(
        "controller-unreachable", cause, "Deploy the controller's host, and open that port to this one."
    )
