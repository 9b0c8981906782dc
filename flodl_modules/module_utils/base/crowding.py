"""sshd drops logins at random once ten are under way (MaxStartups), as when a fleet calls one far end."""

from __future__ import annotations

import os
import time
from typing import Callable, TypeVar

ATTEMPTS = 6  # over about 15 s
T = TypeVar("T")


def past_the_crowd(attempt: Callable[[], T], complaint: Callable[[T], str | None]) -> T:
    """The first outcome that is no dropped login, or else the last. `complaint` finds what ssh said."""
    for number in range(1, ATTEMPTS):
        outcome = attempt()
        if "_exchange_identification" not in (complaint(outcome) or ""):
            return outcome
        time.sleep(number * (0.5 + os.urandom(1)[0] / 255))  # an idle agent does not load `random`
    return attempt()
