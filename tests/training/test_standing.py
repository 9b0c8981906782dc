"""What `status` makes of the records of a host's agent."""

import time

import pytest

from flodl_modules.module_utils.agent import admission
from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.base.files import locked, write_json
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.layout import Layout

FAULT = refuse("gpu-missing", "This host offers no GPU.", "Mend it.", permanent=True).to_json()


@pytest.fixture
def layout(tmp_path):
    layout = Layout(tmp_path / "clusters/c/hosts/a")
    with locked(layout.service_file("join", "lock"), 0):
        yield layout


def tell(layout, fault=None, **news):
    write_json(layout.service_file("join", "status"), {"child": 7, "release": "r", "fault": fault})
    write_json(layout.service_file("join", "progress"), {"pid": 7, "attempt": 1, "fault": None, **news})


def test_an_agent_that_has_no_status_yet_is_starting(layout):
    assert admission.standing(layout)["state"] == "starting"


@pytest.mark.parametrize(("phase", "state"), [("preparing", "failing"), ("resting", "dialing")])
def test_a_fault_that_ended_the_service_stands_until_the_next_has_prepared(layout, phase, state):
    tell(layout, FAULT, phase=phase)
    assert admission.standing(layout)["state"] == state


def test_a_host_that_has_just_been_admitted_is_joined(layout, monkeypatch):
    dialing = {"phase": "dialing", "via": ["127.0.0.1", 1]}
    tell(layout, **dialing, admitted=[])
    monkeypatch.setattr(admission, "_recipe", lambda *_: Recipe("a", "127.0.0.1", 1))
    monkeypatch.setattr(
        admission, "launcher_state", lambda _: {"phase": "staging", "members": [{"host": "a"}]}
    )
    monkeypatch.setattr(admission.Patience, "lasts", lambda _: not tell(layout, **dialing, admitted=[0]))

    assert admission.standing(layout)["state"] == "joined"


@pytest.mark.parametrize("launcher", [None, {"phase": "waiting", "members": []}])
def test_a_binary_that_hangs_before_it_dials_fails_status_and_a_deploy(layout, monkeypatch, launcher):
    monkeypatch.setattr(admission, "_recipe", lambda *_: Recipe("a", "127.0.0.1", 1, stall_timeout=1000))
    monkeypatch.setattr(admission, "launcher_state", lambda _: launcher)
    dialing = {"phase": "dialing", "via": ["127.0.0.1", 1], "signed": True}

    tell(layout, **dialing, admitted=[], dialing_at=time.time() - 10)
    assert admission.standing(layout)["state"] == "dialing"
    assert admission.UNDIALLED in admission.await_launcher(layout, 0, "dialing")["notes"]

    tell(layout, **dialing, admitted=[], dialing_at=time.time() - 1001)
    found = admission.standing(layout)
    assert (found["state"], found["fault"]["code"]) == ("failing", "binary-stalled")
    with pytest.raises(Refusal, match=r"over 1000 s.*binary-stalled"):
        admission.await_launcher(layout, 0, "dialing")

    tell(layout, **dialing, admitted=[0], dialing_at=time.time() - 1001)
    assert admission.standing(layout)["fault"] is None
