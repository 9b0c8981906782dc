"""The admission window: who may join, and when enough have. It holds no member and reads no real clock."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from flodl_modules.module_utils.base.address import is_loopback
from flodl_modules.module_utils.base.findings import Finding, refuse

from ..settings import Settings

Offers = Mapping[str, int]  # the ranks that each present host offers
Standing = Literal["waiting", "staging", "closed", "expired"]


@dataclass(frozen=True)
class JoinRules:
    """floDl's `cluster.controller.join`, and the hosts that the deploy named. A deploy fills in defaults."""

    roster: tuple[str, ...]
    min_rank_start: int | None  # None: the whole roster
    target_ranks: int | None  # None: the whole roster, or no target with discovery
    join_timeout: float
    max_join_timeout: float
    open_admission: bool
    discovery: bool
    tunnel_only: bool
    start: str

    @classmethod
    def parse(cls, settings: Settings) -> JoinRules:
        return cls(
            roster=tuple(settings.texts("roster")),
            min_rank_start=settings.optional_count("min_rank_start"),
            target_ranks=settings.optional_count("target_ranks"),
            join_timeout=settings.duration("join_timeout"),
            max_join_timeout=settings.duration("max_join_timeout"),
            open_admission=settings.flag("open_admission"),
            discovery=settings.flag("discovery"),
            tunnel_only=settings.flag("tunnel_only"),
            start=settings.choice("start", ("auto", "manual", "hybrid")),
        )

    def check_host(self, host: str, peer: str) -> None:
        """Refuse a host that has proved the token and still may not join. `peer` is the IP it came from."""
        if self.tunnel_only and not is_loopback(peer):
            cause = f"{host} dialled from {peer}, and with tunnel_only hosts come through SSH."
            raise refuse("tunnel-only", cause, "Give its recipe join.ssh.", permanent=True)
        if not self.discovery and host not in self.roster:
            cause = f"{host} is not on the controller's roster, and discovery is off."
            fix = "List it under deploy.hosts and run `fdl-deploy up`, or set discovery: true."
            raise refuse("unknown-host", cause, fix)

    def has_quorum(self, offers: Offers) -> bool:
        return self._reaches(self.min_rank_start, offers)

    def has_target(self, offers: Offers) -> bool:
        untargeted = self.target_ranks is None and self.discovery
        return not untargeted and self._reaches(self.target_ranks, offers)

    def _reaches(self, ranks: int | None, offers: Offers) -> bool:
        if ranks is None:
            return bool(offers) and all(host in offers for host in self.roster)
        return sum(offers.values()) >= ranks

    def roster_ranks(self, offers: Offers) -> int:
        """A host that has not come yet counts as one rank, the least that it can offer."""
        return sum(offers.get(host, 1) for host in self.roster) or 1


class Window:
    """Says when enough ranks have joined. It opens when it is made; ask `standing` after every change."""

    def __init__(self, rules: JoinRules, clock: Callable[[], float] = time.monotonic) -> None:
        self.rules = rules
        self.armed = False
        self._clock = clock
        self._opened = clock()
        self._resume: tuple[int, float] | None = None
        self._quorum_since: float | None = None

    @classmethod
    def resuming(
        cls, rules: JoinRules, ranks: int, patience: float, clock: Callable[[], float] = time.monotonic
    ) -> Window:
        """A window for a run that has already begun, which closes without `fdl-deploy start`.

        It closes on a quorum that has `ranks` again, or that has waited `patience` seconds for them.
        """
        window = cls(rules, clock)
        window._resume = ranks, min(patience, rules.join_timeout)
        return window

    def standing(self, offers: Offers) -> Standing:
        rules, now = self.rules, self._clock()
        overdue = now - self._opened >= rules.max_join_timeout
        if not rules.has_quorum(offers):
            self.armed, self._quorum_since = False, None
            return "expired" if overdue else "waiting"
        if self._quorum_since is None:
            self._quorum_since = now
        if self.armed:
            return "closed"
        if self._resume:
            ranks, patience = self._resume
            ready = overdue or sum(offers.values()) >= ranks or now - self._quorum_since >= patience
            return "closed" if ready else "waiting"
        if rules.start != "manual" and (rules.has_target(offers) or now - self._opened >= rules.join_timeout):
            return "closed"
        return "expired" if overdue else "waiting" if rules.start == "auto" else "staging"

    def arm(self, offers: Offers) -> None:
        """Close on the operator's command, for as long as the quorum stays."""
        if self.rules.start == "auto":
            cause = "The window closes by itself, as cluster.controller.join.start is auto."
            raise refuse("start-is-auto", cause, "Set it to manual or hybrid.", permanent=True)
        if not self.rules.has_quorum(offers):
            raise refuse("no-quorum", f"{self._shortfall(offers)}.", "Start when more hosts have joined.")
        self.armed = True

    def expiry(self, offers: Offers) -> Finding:
        """Why the window has expired."""
        why = "Nobody ran `fdl-deploy start`" if self.rules.has_quorum(offers) else self._shortfall(offers)
        cause = f"{why} within max_join_timeout, {self.rules.max_join_timeout:g} s."
        return Finding("window-expired", cause, "Open a new window with `fdl-deploy up`.")

    def _shortfall(self, offers: Offers) -> str:
        if self.rules.min_rank_start is not None:
            return f"Only {sum(offers.values())} of the {self.rules.min_rank_start} ranks of a quorum joined"
        absent = [host for host in self.rules.roster if host not in offers]
        return f"{', '.join(absent) or 'A first host'} did not join"

    def describe(self, offers: Offers, *, is_open: bool = True) -> dict[str, Any]:
        """floDl's fields of /state.json, but for `phase` and `members`."""
        rules, age = self.rules, self._clock() - self._opened
        untargeted = rules.discovery or rules.start == "manual"

        def left(limit: float) -> int | None:
            return math.ceil(limit - age) if is_open and age < limit else None

        return {
            "joined_ranks": sum(offers.values()),
            "joined_hosts": len(offers),
            "min_rank_start": rules.min_rank_start or rules.roster_ranks(offers),
            "target_ranks": rules.target_ranks or (None if untargeted else rules.roster_ranks(offers)),
            "window_remaining_secs": left(rules.join_timeout),
            "cap_remaining_secs": left(rules.max_join_timeout),
            "start_mode": rules.start,
            "start_armed": self.armed,
        }
