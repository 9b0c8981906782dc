"""A real controller, with real stages where they end quickly and scripted ones otherwise."""

import contextlib
import json
import socket
import ssl
import threading

import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_modules.module_utils.base.tls import SERVER_NAME, anonymous_context
from flodl_runtime.control.membership import STRANGERS_A_MINUTE
from flodl_runtime.links.certificates import command_credentials
from flodl_runtime.links.credentials import host_credentials
from flodl_runtime.protocol import VERSION, Offer, Step, decode, encode

from .rig import TOKEN, Rig, code_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("admission"), tiny, [0, 2, 6]) as rig:
        rig.start_controller(stall_timeout=4)
        rig.state()
        yield rig


@pytest.fixture(autouse=True)
def empty(rig):
    yield
    while rig.stages:
        rig.stages.popitem()[1].kill()
    rig.state(lambda state: {stage["state"] for stage in state["stages"]} == {"absent"})


def hello(rig, index, **changes):
    node = {
        **{key: rig.common[key] for key in ("cluster", "release", "context", "max_requests")},
        **{"version": VERSION, "instance": new_nonce(), "signature": "s1", "precision": "f16"},
        **{"addr": rig.addrs[index], "host": f"h{index}", "ip": "127.0.0.1", "port": rig.ports[index]},
        **{"layers": rig.layers[index], "device": "cpu", **changes},
    }
    return encode("hello", node=node)


@contextlib.contextmanager
def dial(rig, words, context=None):
    tls = {"ssl": context or host_credentials(TOKEN).client_context(), "server_hostname": SERVER_NAME}
    with connect(f"wss://127.0.0.1:{rig.port}/join", proxy=None, close_timeout=0.1, **tls) as connection:
        if words:
            connection.send(words)
        yield connection, decode(connection.recv(60))


@contextlib.contextmanager
def scripted(rig, index, on_step=None):
    """A node that says it has loaded and linked, and answers pings."""

    def obey():
        epoch = None
        with contextlib.suppress(Exception):
            for message in map(decode, connection):
                if message["type"] == "ping":
                    connection.send(encode("pong", vitals={}))
                elif message["type"] == "assign":
                    facts = {"gpus": [], "kernel": "none", "blocks": 64, "chunk": 256}
                    connection.send(encode("loaded", order=message["order"], **facts))
                elif message["type"] == "form":
                    epoch = message["epoch"]
                    connection.send(encode("formed", epoch=epoch))
                elif message["type"] == "step" and on_step:
                    step = Step.from_json(message["step"])
                    tokens = [on_step() for run in step.runs for _ in run.sampling]
                    connection.send(encode("done", epoch=epoch, id=step.id, seconds=0, tokens=tokens))

    with dial(rig, hello(rig, index)) as (connection, reply):
        assert reply["type"] == "welcome"
        offer = Offer(rig.layers[index], frozenset(), False, None, 0, "device", 0)
        connection.send(encode("offer", offer=offer.to_json(), vitals={}))
        threading.Thread(target=obey, daemon=True).start()
        yield


def refusal_code(rig, words, context=None):
    with dial(rig, words, context) as (_, reply):
        return reply["refusal"]["findings"][0]["code"]


def test_a_wrong_token_ends_the_stage_before_it_loads_and_both_ends_say_why(rig):
    (rig.folder / "other").write_text("another token")
    stage = rig.start_stage(0, token_file=str(rig.folder / "other"))

    finding = stage.fault()

    assert (finding.code, stage.popen.returncode) == ("wrong-token", 2)
    assert "Loading" not in stage.log
    assert finding.cause in rig.controller.log
    assert rig.state()["refusals"][-1] == {
        "addr": rig.addrs[0],
        "code": "wrong-token",
        "cause": finding.cause,
    }


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"cluster": "other"}, "wrong-cluster"),
        ({"version": VERSION + 1}, "wrong-version"),
        ({"signature": "s2"}, "wrong-model"),
        ({"addr": "stranger:1\nAdmitted"}, "unknown-node"),
        ({"layers": [0, 3]}, "wrong-layers"),
        ({"context": 16}, "wrong-capacity"),
        ({"max_requests": 1}, "wrong-capacity"),
        ({"port": None}, "bad-hello"),
        ({"host": "h" * 10_000}, "bad-hello"),
    ],
)
def test_a_node_that_is_not_the_planned_one_is_refused(rig, change, code):
    assert refusal_code(rig, hello(rig, 0, **change)) == code
    assert code in [refusal["code"] for refusal in rig.state()["refusals"]]
    assert "\nAdmitted" not in rig.controller.log


@pytest.mark.parametrize("words", ["nonsense", b"\x80", "[" * 99, '{"type": "hello", "node": 1}', None])
def test_anything_but_a_hello_is_refused(rig, words):
    assert refusal_code(rig, words) == "bad-hello"


def test_no_certificate_and_a_commands_certificate_admit_no_node(rig):
    for context in (anonymous_context(), command_credentials(TOKEN).client_context()):
        assert refusal_code(rig, hello(rig, 0), context) == "wrong-token"


def test_strangers_cannot_flush_the_log(rig):
    before = rig.controller.log.count("\n")
    for number in range(3 * STRANGERS_A_MINUTE):
        refusal_code(rig, hello(rig, 0, addr=f"stranger:{number}"), anonymous_context())
    assert rig.controller.log.count("\n") - before <= STRANGERS_A_MINUTE


def test_a_node_that_answers_keeps_its_place(rig):
    with scripted(rig, 0):
        assert refusal_code(rig, hello(rig, 0)) == "duplicate-node"
        rig.state(lambda state: state["stages"][0]["state"] == "joined")


def test_a_restarted_node_replaces_its_dead_connection(rig):
    with dial(rig, hello(rig, 0)), scripted(rig, 0):
        assert rig.state(lambda state: state["members"])["members"][0]["addr"] == rig.addrs[0]


def test_a_stage_refuses_a_controller_that_cannot_prove_the_token(rig):
    def pretend(connection):
        heard.append(json.loads(connection.recv())["node"])
        connection.send(encode("welcome"))

    heard, context = [], host_credentials("another token").server_context()
    context.verify_mode = ssl.CERT_NONE
    with serve(pretend, "127.0.0.1", 0, ssl=context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stage = rig.start_stage(
            0, controller={"address": "127.0.0.1", "port": server.socket.getsockname()[1]}
        )
        assert "could not prove" in stage.fault().cause
    assert [sorted(node) for node in heard] == [["addr", "cluster", "host", "version"]]


def test_a_link_that_cannot_form_is_reported_and_tried_again(rig):
    rig.start_stage(0)
    with scripted(rig, 1):  # nothing listens on its port
        state = rig.state(lambda state: state["error"] and state["error"]["code"] == "link-failed")
        assert (state["phase"], state["serving"]) == ("forming", False)
        assert f"from {rig.addrs[0]} to {rig.addrs[1]}" in state["error"]["cause"]
        assert f"port {rig.ports[1]}" in state["error"]["fix"]
        assert rig.state(lambda later: later["epoch"] > state["epoch"])["error"] == state["error"]


def test_a_step_that_never_ends_fails_the_request_and_names_the_stage(rig):
    with scripted(rig, 0, lambda: None), scripted(rig, 1):
        epoch = rig.serving()["epoch"]
        with pytest.raises(Refusal, match=rig.addrs[1]) as caught:
            rig.ask()
        assert code_of(caught) == "pipeline-stalled"
        rig.serving(after_epoch=epoch)


def test_without_max_tokens_an_answer_fills_the_context(rig):
    with scripted(rig, 0, lambda: None), scripted(rig, 1, lambda: 50):
        rig.serving()
        answer = rig.ask("a" * 1000, max_tokens=None)
    assert (answer["token_ids"], answer["finish_reason"]) == ([50] * 24, "length")


def test_a_model_that_overflows_gets_a_fix(rig):
    with scripted(rig, 0, lambda: None), scripted(rig, 1, lambda: None):
        rig.serving()
        with pytest.raises(Refusal, match="bf16 or f32") as caught:
            rig.ask()
    assert code_of(caught) == "not-finite"


def test_a_port_in_use_ends_either_process(rig):
    controller = rig.controller
    with socket.create_server(("127.0.0.1", rig.ports[0])):
        assert rig.start_stage(0).fault().code == "port-in-use"
    second, rig.controller = rig.start_controller(), controller
    assert second.fault().code == "port-in-use"


@pytest.mark.parametrize(
    "change",
    [{"format": 2}, {"layers": [0, 7]}, {"precision": 8}, {"port": "1"}, {"token_file": "absent"}],
)
def test_a_wrong_config_ends_the_stage_with_a_fault(rig, change):
    assert rig.start_stage(0, **change).fault().code == "bad-runtime-config"


def test_a_missing_gpu_is_a_refusal(rig, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert rig.start_stage(0, device="cuda").fault().code == "device-missing"


def test_a_crash_in_a_thread_ends_the_process_with_a_fault_and_a_traceback(rig, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("1 / 0")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    stage = rig.start_stage(0)
    assert stage.popen.wait(60) == 1
    assert (
        "ZeroDivisionError" in json.loads((stage.folder / "fault.json").read_text())["findings"][0]["cause"]
    )
    assert "Traceback" in stage.log
