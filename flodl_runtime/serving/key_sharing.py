"""Keeps a copy of the named keys on every connected stage, and takes in what is newer in theirs."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from ..control.membership import INCUMBENT_TIMEOUT
from ..named_keys import NamedKeys
from ..process import log
from ..protocol import Message
from .membership import StageMember
from .pipelines import Pipelines


class KeySharing:
    """A stage sends its copy before its offer, so no pipeline forms on an older record than its stages'."""

    def __init__(self, keys: NamedKeys, pipelines: Pipelines) -> None:
        self.keys, self._pipelines = keys, pipelines

    async def admit(self, node: Message, origin: str) -> StageMember:
        member = await self._pipelines.admit(node, origin)
        self._send([member])
        return member

    def hear(self, member: StageMember, message: Message) -> None:
        if message["type"] == "keys":
            self.merge(message["keys"])
        else:
            self._pipelines.hear(member, message)

    def merge(self, theirs: Mapping[str, Sequence[Any]]) -> None:
        try:
            if not self.keys.merge(theirs):
                return
        except OSError as error:
            log.warning("Cannot store the named keys: %s.", error.strerror)
        self._send(self._pipelines.members)

    async def publish(self) -> None:
        """Send a change, and wait for each stage's next word, so that the change outlives this host."""
        members = self._pipelines.members
        self._send(members)
        await asyncio.gather(*(member.answers(INCUMBENT_TIMEOUT) for member in members))

    def _send(self, members: Sequence[StageMember]) -> None:
        for part in self.keys.parts():
            for member in members:
                member.send("keys", keys=part)
