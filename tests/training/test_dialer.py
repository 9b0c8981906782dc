"""When a waiting agent tries again, and what it is doing when a window opens."""

import contextlib
import socket
from types import SimpleNamespace

import pytest

from flodl_modules.module_utils.agent import dialer, watch
from flodl_modules.module_utils.agent.binary import Binary
from flodl_modules.module_utils.agent.recipe import Place, Program, Recipe
from flodl_modules.module_utils.agent.tunnel import Way


class Enough(Exception):
    pass


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def prepared(monkeypatch):
    """Each program that was prepared. As a tree's, it does not last. It never dials."""
    programs = []

    def prepare(*_):
        programs.append(Program(["/bin/sleep", "600"], None, {}, {"run_id": None}, {}, lasts=False))
        return programs[-1]

    monkeypatch.setattr(Binary, "prepare", prepare)
    return programs


def agent(folder, port, **recipe):
    binary = Binary(
        Recipe("a", "127.0.0.1", port, **recipe), Place(folder, folder), None, print, deployed=True
    )
    return dialer.Dialer(binary, dialer.Owner())


def test_a_far_end_that_is_down_is_tried_often_and_nothing_is_prepared_meanwhile(
    tmp_path, monkeypatch, closed_port, prepared
):
    pauses = []

    def wait(self, until, fault):
        pauses.append((until - dialer.time.monotonic() <= dialer.UNREACHED, fault.findings[0].code))
        if len(pauses) == 3:
            raise Enough

    monkeypatch.setattr(dialer.Dialer, "_wait", wait)
    with pytest.raises(Enough):
        agent(tmp_path, 1337, ssh={"target": "127.0.0.1", "port": closed_port}).run()

    assert (pauses, len(prepared)) == ([(True, "tunnel-failed")] * 3, 1)


def test_a_window_that_opens_ends_the_trial(tmp_path, monkeypatch, closed_port, prepared):
    dialled, followed = [], Binary.followed

    @contextlib.contextmanager
    def noted(self, program, address, *, quiet):
        dialled.append(address[1] == closed_port)
        if dialled[-1]:
            raise Enough
        with followed(self, program, address, quiet=quiet) as running:
            yield running

    monkeypatch.setattr(Binary, "followed", noted)
    monkeypatch.setattr(
        watch, "launcher_state", lambda _: {"phase": "waiting", "members": []} if dialled else None
    )
    with pytest.raises(Enough):
        agent(tmp_path, closed_port).run()

    assert dialled == [False, True]


@pytest.mark.parametrize(
    ("is_forwarded", "state", "looks"),
    [(False, None, 8), (True, {"phase": "training", "members": []}, 8), (True, None, 4)],
)
def test_a_look_that_the_far_sshd_logs_is_made_half_as_often(monkeypatch, is_forwarded, state, looks):
    asked, clock = [], SimpleNamespace()
    monkeypatch.setattr(watch, "time", clock)
    monkeypatch.setattr(watch, "launcher_state", lambda address: asked.append(address) or state)
    watching = watch.Watch(Way(("127.0.0.1", 1), is_forwarded=is_forwarded))

    for tick in range(32):
        clock.monotonic = lambda tick=tick: tick * dialer.TICK
        watching.state()

    assert len(asked) == looks
