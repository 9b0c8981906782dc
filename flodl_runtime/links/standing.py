"""Asks one of a cluster's two controllers for /standing: the facts that decide which of them is active."""

from __future__ import annotations

import http.client
import json
import socket
import ssl
import threading
from dataclasses import dataclass

from flodl_modules.module_utils.base.tls import SERVER_NAME

from ..protocol import Message

ANSWER_LIMIT = 2.0


@dataclass(frozen=True)
class Standing:
    """A controller's reply to /standing. Stages move to the one with the higher `rank`."""

    held: bool  # a deploy is restarting its stages, and they are to return to it
    stages: int  # connected to it
    is_first: bool
    holds: bool = False  # it holds new requests
    keys: str = ""  # a digest of its named keys
    is_stuck: bool = False  # no pipeline of its own serves, or is about to serve again

    @property
    def claim(self) -> tuple[bool, int]:
        return self.held, self.stages

    @property
    def is_idle(self) -> bool:
        return not any(self.claim)

    @property
    def rank(self) -> tuple[bool, int, bool]:
        return self.held, self.stages, self.is_first


class Poller:
    """Reads a controller's routes on one connection that it keeps. None stands for any failure."""

    def __init__(self, controller: tuple[str, int], context: ssl.SSLContext) -> None:
        self._controller, self._context = controller, context
        self._link = http.client.HTTPConnection("controller")
        self._link.auto_open = 0
        self._lock = threading.Lock()

    def standing(self) -> Standing | None:
        reply = self.get("/standing") or {}
        try:
            return Standing(**reply["standing"])
        except (KeyError, TypeError):  # no reply, or that of another release
            return None

    def get(self, path: str) -> Message | None:
        with self._lock:
            for _ in range(2 if self._link.sock else 1):  # the controller may have closed a kept connection
                try:
                    return self._get(path)
                except (OSError, ValueError, http.client.HTTPException) as error:
                    self._link.close()
                    if isinstance(error, TimeoutError):
                        break
            return None

    def _get(self, path: str) -> Message | None:
        if self._link.sock is None:
            with socket.create_connection(self._controller, ANSWER_LIMIT) as plain:
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._link.sock = self._context.wrap_socket(plain, server_hostname=SERVER_NAME)
        self._link.request("GET", path)
        response = self._link.getresponse()
        reply: Message = json.loads(response.read())
        return reply if response.status == 200 else None
