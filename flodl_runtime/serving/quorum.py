"""When a pipeline with no planned nodes first forms: once its admission window has closed."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from flodl_modules.module_utils.base.findings import refuse

from ..control import clock
from ..control.window import Rules, Window
from ..process import log


class Quorum:
    """Each node counts as one rank. Those that come after the window has closed are standbys."""

    def __init__(self, rules: Rules | None) -> None:
        self._window = Window(rules, clock.now) if rules else None
        self._seats: dict[str, int] = {}
        self.standing = "waiting" if rules else "closed"

    @property
    def is_closed(self) -> bool:
        return self.standing == "closed"

    def lets_form(self, addrs: Collection[str]) -> bool:
        self._seats = dict.fromkeys(addrs, 1)
        if self._window and not self.is_closed:
            self.standing = self._window.standing(self._seats)
            if self.standing == "expired":  # a service has no run to give up
                log.warning("%s A new window opens.", self._window.expiry(self._seats).cause)
                self._window, self.standing = Window(self._window.rules, clock.now), "waiting"
        return self.is_closed

    def start(self) -> None:
        if self._window is None or self.is_closed:
            raise refuse("no-window", "This pipeline waits for no word to start.", "See `fdl-deploy status`.")
        self._window.arm(self._seats)

    def describe(self) -> dict[str, Any]:
        """Its fields of /state.json, while it is open."""
        if self._window is None or self.is_closed:
            return {}
        return {**self._window.describe(self._seats), "phase": self.standing}
