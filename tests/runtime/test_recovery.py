"""One cluster of three stages with no standby and no room to spare. Each test breaks it."""

import signal

import pytest

from flodl_modules.module_utils.base.findings import Refusal

from .rig import Rig, code_of, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    settings = {"context": 8192, "max_ram": 1, "heartbeat_timeout": 3, "speculation": False}  # answers last
    with Rig(tmp_path_factory.mktemp("recovery"), tiny, [0, 2, 4, 6], **settings) as rig:
        for index in range(3):
            rig.start_stage(index)
        until(lambda: all("Dialling again" in stage.log for stage in rig.stages.values()))
        rig.start_controller()
        rig.serving()
        yield rig, rig.ask()


@pytest.fixture
def rig(cluster):
    rig, answer = cluster
    epoch = rig.serving()["epoch"]
    yield rig
    assert rig.serving(after_epoch=epoch)["error"] is None
    assert rig.ask() == answer


def break_during_a_request(rig, fault):
    events = rig.client.generate(prompt="Hello")
    next(events)
    fault()
    with pytest.raises(Refusal) as caught:
        list(events)
    return caught


def test_f29_a_killed_stage_is_named_and_takes_its_place_again(rig):
    caught = break_during_a_request(rig, rig.stages[1].kill)

    assert code_of(caught) == "node-lost" and rig.addrs[1] in str(caught.value)
    state = rig.state()
    assert (state["phase"], state["error"]["code"]) == ("waiting", "node-lost")
    assert [stage["state"] for stage in state["stages"]] == ["joined", "absent", "joined"]
    with pytest.raises(Refusal, match=rig.addrs[1]):
        rig.ask()
    rig.start_stage(1)
    state = rig.state(lambda state: state["stages"][1]["state"] == "loading")
    assert [member["addr"] for member in state["members"]] == [rig.addrs[0], rig.addrs[2]]


def test_a_frozen_stage_is_found_by_its_silence(rig):
    frozen = rig.stages[0].popen
    caught = break_during_a_request(rig, lambda: frozen.send_signal(signal.SIGSTOP))
    frozen.send_signal(signal.SIGCONT)
    assert f"{rig.addrs[0]} on h0 was lost: it was silent" in str(caught.value)


def test_a_restarted_controller_finds_its_stages_still_loaded(rig):
    caught = break_during_a_request(rig, rig.controller.popen.terminate)

    assert code_of(caught) == "controller-lost"
    assert rig.controller.popen.wait(60) == 0
    rig.start_controller()
    rig.serving()
    assert [stage.log.count("Loading layers") for stage in rig.stages.values()] == [1, 1, 1]


def test_a_stage_that_waits_on_a_link_stops_on_sigterm(rig):
    first, last = rig.stages[0].popen, rig.stages[2]

    def stop_while_waiting():
        first.send_signal(signal.SIGSTOP)
        last.popen.terminate()
        assert last.popen.wait(60) == 0
        first.send_signal(signal.SIGCONT)

    assert rig.addrs[2] in str(break_during_a_request(rig, stop_while_waiting).value)
    assert not (last.folder / "fault.json").exists()
    rig.start_stage(2)
