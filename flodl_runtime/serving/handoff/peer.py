"""What a controller knows of the cluster's other controller, and whether that is the active one."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import Callable
from typing import Any

from flodl_modules.module_utils.base.tls import SERVER_NAME, Credentials, anonymous_context

from ...control import clock
from ...links.callers import COMMAND
from ...links.credentials import derive, host_credentials
from ...links.standing import ANSWER_LIMIT, Poller, Standing
from ...process import spawn
from ..api_keys import KeySharing
from ..pipelines import Pipelines

POLL = 0.25
ARRIVAL_WAIT = 5.0  # for stages to come here, after they have given up on a silent controller

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Peer:
    """The other controller, polled by a thread. In a cluster with only one, `leads` is always false."""

    def __init__(self, pipelines: Pipelines, sharing: KeySharing) -> None:
        self._pipelines, self._sharing = pipelines, sharing
        config = pipelines.config
        self._place = config.controllers[config.is_first] if config.controllers else None
        self._last: Standing | None = None
        self._silent_from: float | None = clock.now()
        self._contexts: dict[str | None, ssl.SSLContext] = {}  # by the role of a caller
        if self._place:
            hosts, anyone = host_credentials(config.token).hosts, anonymous_context()
            anyone.verify_mode = ssl.CERT_REQUIRED
            anyone.load_verify_locations(cadata=hosts)
            command = Credentials(derive("command_identity", config.token), hosts).client_context()
            self._contexts = {None: anyone, COMMAND: command}
            poller = Poller((self._place.address, self._place.port), command)
            spawn("peer", self._keep_polling, poller, asyncio.get_running_loop().call_soon_threadsafe)

    def own(self, *, holds: bool = False) -> Standing:
        """This controller's standing. A stage counts from its offer, which ends what it first sends."""
        pipelines = self._pipelines
        stages = sum(member.offer is not None for member in pipelines.members)
        is_stuck = not any(one.cluster.serving or one.cluster.recovering for one in pipelines.all)
        keys = self._sharing.keys.digest
        return Standing(pipelines.held, stages, pipelines.config.is_first, holds, keys, is_stuck)

    @property
    def leads(self) -> bool:
        """Whether the other is the active controller, or was so lately that it or its stages may yet come."""
        if self._last is None or self._last.is_idle:
            return False
        own, config = self.own(), self._pipelines.config
        patience = config.stall_timeout if self._last.held else config.heartbeat_timeout + ARRIVAL_WAIT
        is_recent = self._silent_from is None or clock.now() - self._silent_from < patience
        if self._last.held:  # in a deploy, a stage may come here while the other restarts
            is_replaced = self.is_silent and any(one.cluster.serving for one in self._pipelines.all)
        else:  # a stage that cannot reach the other stays here, though the other serves without it
            has_only_strays = own.is_stuck and not (self.is_silent or self._last.is_stuck)
            is_replaced = own.stages > 0 and not has_only_strays
        return is_recent and self._last.rank > own.rank and not is_replaced

    @property
    def is_silent(self) -> bool:
        return self._silent_from is not None

    @property
    def takes_requests(self) -> bool:
        return not (self._last is None or self._last.holds or self.is_silent)

    async def dial(self, role: str | None) -> Streams | None:
        """A connection in the cluster's TLS, with the rights of that role."""
        assert self._place
        try:
            opening = asyncio.open_connection(
                self._place.address, self._place.port, ssl=self._contexts[role], server_hostname=SERVER_NAME
            )
            return await asyncio.wait_for(opening, ANSWER_LIMIT)
        except (OSError, asyncio.TimeoutError):
            self._hear(None)
            return None

    def describe(self) -> list[dict[str, Any]]:
        """`controllers` of /state.json."""
        if not self._place:
            return []
        own, other = self.own(), None if self.is_silent else self._last
        is_active = not own.is_idle and (other is None or own.rank > other.rank)
        theirs = "absent" if other is None else "standby" if is_active or other.is_idle else "active"
        ours = "active" if is_active else "standby"
        return [
            {"host": one.host, "address": one.address, "state": theirs if one == self._place else ours}
            for one in self._pipelines.config.controllers
        ]

    def _hear(self, standing: Standing | None) -> None:
        if standing:
            self._last, self._silent_from = standing, None
        elif self._silent_from is None:
            self._silent_from = clock.now()

    def _keep_polling(self, poller: Poller, call: Callable[..., object]) -> None:
        """In a thread of its own. It also takes in the other's named keys, for when no stage is connected."""
        while True:
            standing = poller.standing()
            if standing and standing.keys != self._sharing.keys.digest and (reply := poller.get("/keys")):
                issues = {one["name"]: (one["issued"], one["revoked"]) for one in reply["keys"]}
                call(self._sharing.merge, issues)
            call(self._hear, standing)
            time.sleep(POLL)
