"""One cluster of two stages, run from a zip, as its clients see it."""

import concurrent.futures
import contextlib
import http.client
import json
import socket
import threading
import zipfile

import pytest

from flodl_deploy.planning.capacity import CONTROLLER_BYTES
from flodl_deploy.supply.app import PACKED
from flodl_modules.module_utils.base.client import MAX_BODY, Client
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.tls import SERVER_NAME
from flodl_runtime.links.certificates import command_credentials
from flodl_runtime.serving.scheduling.scheduler import MAX_WAITING

from .rig import ROOT, TOKEN, Recorder, Rig, code_of, relay

pytestmark = pytest.mark.slow
CREDENTIALS = command_credentials(TOKEN)
CONTEXT = CREDENTIALS.client_context()


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    with zipfile.ZipFile(folder / "code.zip", "w") as archive:
        for path in [*ROOT.glob("flodl_runtime/**/*"), *ROOT.glob("flodl_modules/**/*.py")]:
            if path.suffix in PACKED:
                archive.write(path, path.relative_to(ROOT))
    env = {"PYTHONPATH": str(folder / "code.zip"), "ws_proxy": "http://127.0.0.1:1"}
    with Rig(folder, tiny, [0, 2, 6], env=env, context=8192, max_ram=1) as rig:
        rig.recorder = Recorder(rig.port)
        rig.start_controller(seed=2)
        rig.start_stage(0, controller={"address": "127.0.0.1", "port": rig.recorder.port})
        rig.start_stage(1, precision="bf16")
        rig.serving()
        yield rig
        rig.recorder.close()


def post(rig, body, headers=None, *, secure=True):
    connection = http.client.HTTPConnection("127.0.0.1", rig.port, timeout=30)
    connection.connect()
    if secure:
        connection.sock = CONTEXT.wrap_socket(connection.sock, server_hostname=SERVER_NAME)
    connection.request("POST", "/generate", body, headers or {})
    return connection, connection.getresponse()


def refusal_of(rig, body, headers=None, **options):
    connection, response = post(rig, body, headers, **options)
    with contextlib.closing(connection):
        return response.status, json.load(response)["refusal"]["findings"][0]["code"]


def test_the_state_lists_the_members_as_they_run(rig):
    state = rig.state()
    assert (state["phase"], state["joined_ranks"], state["error"]) == ("training", 2, None)
    members = [(one["addr"], one["layers"], one["ranks"], one["release"]) for one in state["members"]]
    assert members == [(rig.addrs[0], "0:2", [0], "r1"), (rig.addrs[1], "2:6", [1], "r1")]
    assert [one["precision"] for one in state["stages"]] == ["f32", "bf16"]
    assert json.loads((rig.stages[0].folder / "progress.json").read_text())["phase"] == "loaded"


def test_streamed_events_add_up_to_the_answer(rig):
    before = rig.state()["requests"]["steps"]
    *events, last = rig.client.generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=9)
    assert [event["token_id"] for event in events] == last["token_ids"]
    assert "".join(event["text"] for event in events) == last["text"]
    assert (len(events), last["finish_reason"], last["prompt_tokens"]) == (9, "length", 21)
    assert rig.state()["requests"]["steps"] > before


def test_the_seed_decides_the_tokens_and_the_clusters_is_the_default(rig):
    default, two, again, one = (rig.ask(temperature=1.5, seed=seed)["token_ids"] for seed in (None, 2, 2, 1))
    assert default == two == again != one


def test_a_full_queue_gets_429_and_clients_that_leave_free_their_places(rig):
    assert rig.controller.peak_bytes() < CONTROLLER_BYTES
    with rig.stages[1].frozen(), contextlib.ExitStack() as connections:  # so that no answer ends meanwhile
        held = [post(rig, b'{"prompt": "Hello"}') for _ in range(2 + MAX_WAITING)]
        for connection, _ in held:
            connections.callback(connection.close)
        assert {response.status for _, response in held} == {200}
        assert refusal_of(rig, b'{"prompt": "Hello"}') == (429, "queue-full")
        requests = rig.state()["requests"]
        assert (requests["running"], requests["waiting"]) == (2, MAX_WAITING)
        assert held[-1][1].readline() == b"\n"  # a keep-alive
        steps = rig.state()["requests"]["steps"]
    after = rig.state(lambda state: state["requests"]["running"] == state["requests"]["waiting"] == 0)
    assert after["requests"]["steps"] - steps < 8000
    assert rig.controller.peak_bytes() < CONTROLLER_BYTES + 55_000_000  # well within a host's reserve
    assert rig.ask()["done"]


@pytest.mark.parametrize(
    ("ask", "code", "named"),
    [
        ({"prompt": "a" * 8192}, "prompt-too-long", "8192 tokens"),
        ({"prompt": "a" * 2_000_000}, "prompt-too-long", "2000000 characters"),
        ({"prompt": "a" * MAX_BODY}, "body-too-large", "4 MiB"),
        ({"prompt": ""}, "bad-request", "empty"),
        ({"prompt": "\ud800"}, "bad-request", "body"),
        ({}, "bad-request", "prompt or messages"),
        ({"messages": [{"role": "user"}]}, "bad-request", "messages.0.content"),
        ({"prompt": "a", "max_tokens": 0}, "bad-request", "max_tokens"),
        ({"prompt": "a", "temperature": float("nan")}, "bad-request", "temperature"),
        ({"prompt": "a", "top_p": 0}, "bad-request", "top_p"),
    ],
)
def test_a_wrong_request_is_refused_by_name(rig, ask, code, named):
    with pytest.raises(Refusal, match=named) as caught:
        next(rig.client.generate(**ask))
    assert (code_of(caught), caught.value.exit_code) == (code, 2)


def test_the_server_refuses_what_our_client_would_not_send(rig):
    assert refusal_of(rig, b"[" * 100_000) == (400, "bad-request")
    assert refusal_of(rig, b'{"prompt": "a", "stop": "b"}') == (400, "bad-request")
    assert refusal_of(rig, b'{"prompt": "a"}', secure=False) == (401, "no-credentials")
    assert refusal_of(rig, b"", {"Content-Length": str(MAX_BODY + 1)}) == (413, "body-too-large")


def test_a_wrong_key_is_refused(rig):
    with pytest.raises(Refusal) as caught:
        next(Client.direct("127.0.0.1", rig.port, command_credentials("another")).generate(prompt="a"))
    assert code_of(caught) == "wrong-token"


def test_neither_a_stages_nor_a_commands_connection_can_be_read_on_the_wire(rig):
    recorder, client = rig.recorder, Client.direct("127.0.0.1", rig.recorder.port, CREDENTIALS)
    list(client.generate(prompt="a private matter", max_tokens=1))

    streams = [stream for stream in (*recorder.sent, *recorder.received) if stream]
    wire, logs = b"".join(streams).decode("latin-1"), "".join(process.log for process in rig.processes)
    assert len(streams) >= 4 and all(stream.startswith(b"\x16\x03") for stream in streams)
    assert [word for word in ("HTTP/", "tokens", "private", "flodl-deploy host", TOKEN) if word in wire] == []
    assert TOKEN not in logs and "private" not in logs


def test_a_client_works_through_a_relayed_socket_pair(rig):
    def connect():
        ours, theirs = socket.socketpair()
        far = socket.create_connection(("127.0.0.1", rig.port))
        for ends in ((theirs, far), (far, theirs)):
            threading.Thread(target=relay, args=(*ends, bytearray()), daemon=True).start()
        return ours

    assert list(Client(connect, CREDENTIALS).generate(prompt="Hello", max_tokens=12))[-1] == rig.ask()


def test_everything_listens_on_loopback_alone(rig):
    assert [process.listening() for process in rig.processes] == [{"0100007F"}] * 3


def test_the_controller_loads_no_torch_and_no_stage_keeps_its_files_mapped(rig):
    maps = rig.controller.proc("maps")
    assert "libtorch" not in maps
    assert not any(str(rig.model) in stage.proc("maps") for stage in rig.stages.values())


def test_a_client_pointed_at_a_stages_port_does_it_no_harm(rig):
    with pytest.raises(Refusal):
        Client.direct("127.0.0.1", rig.ports[1], timeout=1).state()
    assert rig.ask()["done"]


def test_a_drain_needs_the_key_lets_a_request_finish_and_holds_new_ones_until_the_release(rig):
    client = Client.direct("127.0.0.1", rig.port, CREDENTIALS)
    with pytest.raises(Refusal, match="wrong-token"):
        Client.direct("127.0.0.1", rig.port, command_credentials("guess")).drain()
    running = client.generate(prompt="Hello", max_tokens=5)
    next(running)

    client.drain()

    assert list(running)[-1]["done"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        later = pool.submit(list, client.generate(prompt="Hello", max_tokens=1))
        assert not concurrent.futures.wait([later], 1.5).done
        client.order("/release")
        assert later.result(60)[-1]["done"]
