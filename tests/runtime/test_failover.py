"""Real processes on loopback: two stages and a standby for the second, broken in mid-answer."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flodl_modules.module_utils.base.findings import Refusal

from .rig import Rig, code_of

pytestmark = pytest.mark.slow
ASK = {"prompt": "Hello", "max_tokens": 100}
SAMPLED = {**ASK, "temperature": 1.2}


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    settings = {"seed": 7, "max_requests": 16, "heartbeat_timeout": 3, "max_ram": 1}
    with Rig(tmp_path_factory.mktemp("failover"), tiny, [0, 2, 6], standbys=[1], **settings) as rig:
        rig.start().settled()
        yield rig


def roles(rig):
    return {rig.addrs.index(one["addr"]): (one["role"], one["layers"]) for one in rig.settled()["stages"]}


def last_stage(rig):
    return rig.addrs.index(rig.settled()["stages"][1]["addr"])


def answers_through(rig, fault, *asks):
    """Each request's streamed tokens, with the fault struck while all are under way."""
    streams = [rig.client.generate(**ask) for ask in asks]
    with ThreadPoolExecutor(len(asks)) as pool:
        firsts = list(pool.map(next, streams))
    fault()
    events = [[first, *stream] for first, stream in zip(firsts, streams, strict=True)]
    return [[event["token_id"] for event in one[:-1]] for one in events]


def test_a_standby_is_loaded_and_serves_nothing(rig):
    rig.ask()
    standby = rig.state()["stages"][2]
    assert (standby["role"], standby["covers"], standby["layers"]) == ("standby", rig.addrs[1], "2:6")
    assert (standby["state"], standby["steps"]) == ("joined", 0)


def test_f31_sixteen_greedy_prompts_at_once_get_their_solo_answers(rig):
    prompts = [f"{number}: " + "la " * (number * 9) for number in range(16)]
    before = rig.state()["stages"][0]["steps"]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda prompt: rig.ask(prompt, max_tokens=24)["token_ids"], prompts))
    assert rig.state()["stages"][0]["steps"] - before < 16 * 24 * 0.7  # they did share steps
    assert together == [rig.ask(prompt, max_tokens=24)["token_ids"] for prompt in prompts]
    assert len({tuple(tokens) for tokens in together}) > 8


def test_a_next_turn_runs_only_its_new_tokens_and_gets_the_same_answer(rig):
    opening = "An opening that is long enough to take several chunks. " * 12

    def steps_for(prompt):
        before = rig.state()["stages"][1]["steps"]
        answer = rig.ask(prompt, max_tokens=3)["token_ids"]
        return answer, rig.state()["stages"][1]["steps"] - before

    cold, cold_steps = steps_for(opening + "And then?")
    steps_for(opening + "Or what else?")
    warm, warm_steps = steps_for(opening + "And then?")

    assert warm == cold
    assert (warm_steps, cold_steps > 10) == (3, True)


def test_f29_requests_go_on_through_a_kill_and_the_old_node_returns_as_a_standby(rig):
    unbroken = [rig.ask(**ask)["token_ids"] for ask in (ASK, SAMPLED)]

    assert answers_through(rig, rig.stages[1].kill, ASK, SAMPLED) == unbroken

    rig.start_stage(1)
    assert roles(rig) == {0: ("active", "0:2"), 2: ("active", "2:6"), 1: ("standby", "2:6")}
    state = rig.state()
    assert (state["failovers"], state["as_planned"]) == (1, False)
    assert f"{rig.addrs[2]} serves layers 2:6 in place of {rig.addrs[1]}." in [
        event["text"] for event in state["events"]
    ]


def test_a_restarted_controller_keeps_the_failover(rig):
    before, epoch = roles(rig), rig.state()["epoch"]
    rig.controller.kill()
    rig.start_controller()

    assert rig.serving(epoch)["failovers"] == 0
    assert roles(rig) == before != {0: ("active", "0:2"), 1: ("active", "2:6"), 2: ("standby", "2:6")}


def test_a_frozen_stage_that_wakes_never_serves_beside_its_successor(rig):
    unbroken, index = rig.ask(**ASK)["token_ids"], last_stage(rig)
    frozen = rig.stages[index].popen

    assert answers_through(rig, lambda: frozen.send_signal(signal.SIGSTOP), ASK) == [unbroken]

    assert answers_through(rig, lambda: frozen.send_signal(signal.SIGCONT), ASK) == [unbroken]
    assert roles(rig)[index] == ("standby", "2:6")
    assert rig.ask(**ASK)["token_ids"] == unbroken
    assert rig.state()["stages"][2]["steps"] == 0


def test_a_paused_controller_blames_no_stage_and_loses_no_request(rig):
    unbroken, before, failovers = rig.ask(**ASK)["token_ids"], roles(rig), rig.state()["failovers"]

    def pause():
        rig.controller.popen.send_signal(signal.SIGSTOP)
        time.sleep(8)
        rig.controller.popen.send_signal(signal.SIGCONT)

    began = time.time()
    assert answers_through(rig, pause, ASK) == [unbroken]

    assert (roles(rig), rig.state()["failovers"]) == (before, failovers)
    kinds = {event["kind"] for event in rig.state()["events"] if event["at"] > began}
    assert "stalled" in kinds and not kinds & {"lost", "failover", "takeover"}
    time.sleep(4)  # until a loss is no longer put down to the stall


def test_while_a_deploy_holds_the_controller_a_restart_moves_nothing_and_requests_wait(rig):
    unbroken, index, before = rig.ask(**ASK)["token_ids"], last_stage(rig), roles(rig)
    rig.client.order("/hold")

    def restart():
        rig.stages[index].kill()
        rig.state(lambda state: not state["serving"])
        rig.start_stage(index)
        assert rig.ask(**ASK)["token_ids"] == unbroken

    assert answers_through(rig, restart, ASK) == [unbroken]
    rig.client.order("/release")
    assert roles(rig) == before
    assert [event["kind"] for event in rig.state()["events"]][-3:] == ["stopped", "joined", "serving"]


def test_failback_needs_the_planned_nodes_and_costs_no_request(rig):
    unbroken = rig.ask(**ASK)["token_ids"]
    assert last_stage(rig) == 1
    rig.stages.pop(1).kill()
    rig.state(lambda state: state["serving"] and not state["as_planned"])
    with pytest.raises(Refusal, match=rig.addrs[1]):
        rig.client.order("/failback")
    rig.start_stage(1)
    rig.settled()

    assert answers_through(rig, lambda: rig.client.order("/failback"), ASK) == [unbroken]
    rig.settled(as_planned=True)
    assert last_stage(rig) == 1


def test_losing_a_standby_disturbs_nothing_and_a_stage_without_one_is_named(rig):
    epoch = rig.settled()["epoch"]
    rig.stages.pop(2).kill()
    assert rig.state(lambda state: state["stages"][2]["state"] == "absent")["epoch"] == epoch

    with pytest.raises(Refusal, match=rig.addrs[0]) as caught:
        answers_through(rig, rig.stages[0].kill, {"prompt": "Hello", "temperature": 2})  # so no draft ends it
    assert code_of(caught) == "node-lost"
