"""Requests across a restart of the controller. The test keeps the port, as the agent does."""

import concurrent.futures
import contextlib
import http.client
import json
import signal
import time

import pytest

from flodl_modules.module_utils.base.port import HOLD_LIMIT, Port
from flodl_modules.module_utils.base.proof import client_key, default_api_key
from flodl_runtime.serving.handoff.pending import CAPACITY, PendingConnections

from .rig import TOKEN, Rig
from .tiny import make_tiny_model

pytestmark = pytest.mark.slow
ASK = json.dumps({"model": "test", "prompt": "Hello", "max_tokens": 2, "temperature": 0})
ABSENT = {"host": "h", "layers": [0, 6], "precision": "f32", "device": "cpu"}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    model = make_tiny_model(tmp_path_factory.mktemp("model"), eos_token_id=None)
    rig = Rig(tmp_path_factory.mktemp("rig"), model, [0, 6], context=128)
    with rig, contextlib.closing(Port.new()) as rig.kept_port:
        rig.kept_port.open("127.0.0.1", rig.port)
        yield rig.start()


def send(rig, connection=None, *, token=TOKEN, body=ASK):
    connection = connection or http.client.HTTPConnection("127.0.0.1", rig.port, timeout=90)
    key = default_api_key(client_key(token))
    connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {key}"})
    return connection


def secure(rig):
    return http.client.HTTPSConnection("127.0.0.1", rig.port, timeout=90, context=rig.https_context())


def reply(connection, *, close=True):
    response = connection.getresponse()
    body = json.loads(response.read())
    if close:
        connection.close()
    return response.status, body["choices"][0]["text"] if response.status == 200 else body["error"]["code"]


def held(rig, count):
    return rig.state(lambda state: state["holding"] and state["holding"]["requests"] == count)


def restart(rig, **changes):
    rig.controller.popen.terminate()
    assert rig.controller.popen.wait(30) == 0
    return rig.start_controller(**changes)


def test_a_stream_ends_and_what_comes_meanwhile_outlasts_a_controller_that_fails_and_one_that_cannot_form(
    rig,
):
    kept_alive, kept_secure = send(rig), send(rig, secure(rig))
    reply(kept_secure, close=False)
    usual, unbroken = reply(kept_alive, close=False), rig.ask(max_tokens=100)["token_ids"]
    stream = rig.client.generate(prompt="Hello", max_tokens=100)
    rig.stages[0].popen.send_signal(signal.SIGSTOP)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        streamed = pool.submit(list, stream)
        rig.state(lambda state: state["requests"]["running"])
        assert rig.client.drain()["requests"]["owed"] == 1
        native = pool.submit(rig.ask, max_tokens=100)
        waiting = [send(rig), send(rig, body=ASK + " " * 100_000), send(rig, token="outdated")]
        waiting.append(send(rig, secure(rig)))
        held(rig, 4)
        rig.stages[0].popen.send_signal(signal.SIGCONT)
        assert streamed.result(60)[-1]["token_ids"] == unbroken
        rig.state(lambda state: not state["requests"]["owed"])

        assert restart(rig, context=0).fault().code == "bad-runtime-config"
        waiting += [send(rig), send(rig, kept_alive), send(rig, kept_secure)]
        rig.start_controller(stages=[{"addr": "127.0.0.1:1", **ABSENT}])
        assert not held(rig, 7)["serving"]
        rig.stages[0].fault()  # it was refused
        restart(rig)
        rig.start_stage(0)

        assert [reply(one) for one in waiting] == [usual, usual, (401, "invalid_api_key"), *[usual] * 4]
        assert native.result(60)["token_ids"] == unbroken
    assert rig.state()["holding"] is None


def test_a_new_controller_holds_until_the_deploy_has_restarted_every_node(rig):
    rig.client.order("/hold")
    restart(rig)
    waiting = send(rig)

    rig.serving()
    time.sleep(0.5)
    held(rig, 1)
    rig.client.order("/release")

    assert reply(waiting)[0] == 200


def test_the_hold_has_a_size_and_lets_in_no_more_than_the_queue_takes(rig):
    rig.client.drain()
    waiting = [send(rig) for _ in range(CAPACITY)]
    held(rig, CAPACITY)

    assert reply(send(rig)) == (503, "draining")
    rig.client.order("/release")

    assert {reply(one)[0] for one in waiting} == {200}


def test_strangers_get_only_a_share_of_the_hold(rig):
    rig.client.drain()
    strangers = [send(rig, token="guess") for _ in range(CAPACITY // 4)]
    held(rig, len(strangers))

    assert reply(send(rig, token="guess")) == (401, "invalid_api_key")
    waiting = send(rig)
    held(rig, len(strangers) + 1)
    rig.client.order("/release")

    assert (reply(waiting)[0], {reply(one)[0] for one in strangers}) == (200, {401})


def test_a_request_that_has_waited_too_long_is_told_so(rig):
    rig.client.order("/hold")
    rig.client.drain()
    waiting = send(rig)
    held(rig, 1)
    rig.controller.popen.terminate()
    rig.controller.popen.wait(30)
    pending = PendingConnections(*rig.kept_port.pending)
    for guest in list(iter(pending.take, None)):
        with guest.stream:
            pending.put(guest.stream.fileno(), guest.received, guest.since - HOLD_LIMIT)

    rig.start_controller()

    assert reply(waiting) == (503, "draining")
