"""Calls to many hosts from one task."""

import threading

import pytest

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.plugin_utils import deadline


@pytest.mark.parametrize("width", [None, 1])
def test_a_host_that_hangs_or_refuses_costs_no_other_its_answer(width, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(deadline, "_end_children", freed.set)  # it would signal the test's own group

    def refusing():
        raise refuse("no-python", "cause", "fix")

    ended = deadline.each_within(0.3, {"hung": freed.wait, "red": refusing, "sound": lambda: 7}, width=width)

    assert ended["sound"] == 7 and ended["red"].findings[0].code == "no-python"
    assert ended["hung"].findings[0].cause.startswith("Cannot reach hung: it gave no answer")
