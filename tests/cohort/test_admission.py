"""Who a real controller lets in. The hosts here only shake hands."""

import contextlib
import json
import socket
import ssl
import time

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as open_websocket

from flodl_modules.module_utils.base.client import Client
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.tls import SERVER_NAME, anonymous_context
from flodl_runtime.links.certificates import command_credentials
from flodl_runtime.links.connect import connect
from flodl_runtime.protocol import HELLO_TIMEOUT, VERSION, encode
from flodl_runtime.training.messages import Report
from tests.runtime.rig import Recorder, until

from .rig import TOKEN, Rig
from .test_coordinator import hello

pytestmark = pytest.mark.slow


def node(host, **changes):
    return hello(host, **{"version": VERSION, "cluster": "lab", **changes})


@contextlib.contextmanager
def joined(rig, host, token=TOKEN, **changes):
    with connect(("127.0.0.1", rig.port), token, node(host, **changes)) as connection:
        connection.send(encode("report", **vars(Report())))
        yield connection


def dial(rig):
    return open_websocket(
        f"wss://127.0.0.1:{rig.port}/join", proxy=None, ssl=anonymous_context(), server_hostname=SERVER_NAME
    )


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    window = {"discovery": True, "min_rank_start": 2, "start": "manual"}
    with Rig(tmp_path_factory.mktemp("admission"), "", hosts=(), window=window) as rig:
        rig.first = rig.host("first", sig_probe=False)
        rig.checkpoints_id = until(
            lambda: rig.state()["members"] and (rig.checkpoints / ".flodl-folder-id").read_text()
        )
        yield rig


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("wrong-token", {"token": "0" * 32}),
        ("wrong-token", {"token": ""}),
        ("wrong-version", {"version": VERSION + 1}),
        ("wrong-cluster", {"cluster": "other"}),
        ("bad-hello", {"host": " "}),
        ("bad-hello", {"host": "a\x1b[2J"}),
        ("bad-hello", {"devices": [0, 0]}),
        ("bad-hello", {"devices": list(range(257))}),
        ("bad-hello", {"ip": "--standalone"}),
        ("bad-hello", {"identity": None}),
        ("bad-hello", {"gpus": ["x" * 200] * 50}),
    ],
)
def test_a_refusal_is_told_to_both_ends(rig, code, changes):
    with pytest.raises(Refusal, match=code) as caught, joined(rig, **{"host": "x", **changes}):
        pass
    cause, state = caught.value.findings[0].cause, rig.state()
    assert cause in rig.controller.log and cause in [one["cause"] for one in state["refusals"]]
    assert [one["host"] for one in state["members"]] == ["first"]


def test_a_recorded_admission_shows_nothing_and_admits_nobody_when_replayed(rig):
    with contextlib.closing(Recorder(rig.port)) as recorder:
        hello = node("recorded", checkpoints=rig.checkpoints_id)
        with connect(("127.0.0.1", recorder.port), TOKEN, hello):
            pass
    sent, received = bytes(recorder.sent[0]), bytes(recorder.received[0])
    for secret in (b"/join", b"welcome", ssl.PEM_cert_to_DER_cert(command_credentials(TOKEN).hosts)[-64:]):
        assert secret not in sent + received
    until(lambda: "recorded has left" in rig.controller.log)
    log = rig.state(joined_hosts=1) and rig.controller.log

    with socket.create_connection(("127.0.0.1", rig.port), 60) as stream:
        stream.sendall(sent)
        with contextlib.suppress(ConnectionError):
            while stream.recv(1 << 16):
                pass

    assert rig.controller.log.count("recorded") == log.count("recorded")


def test_f25_a_duplicate_is_reported_and_never_replaces_the_first(rig):
    identity = json.loads((rig.first.layout.state / "identity.json").read_text())["identity"]
    for twin in ({"identity": "a sealed clone"}, {"identity": identity}):
        with pytest.raises(Refusal, match="duplicate-host"), joined(rig, "first", **twin):
            pass
    assert rig.refusal("first")["code"] == "duplicate-host"
    assert rig.first.log.count("Admitted") == 1


def test_slow_silent_and_oversized_hellos_block_nobody_and_are_dropped(rig):
    with contextlib.ExitStack() as held:
        mute = [held.enter_context(socket.create_connection(("127.0.0.1", rig.port), 60)) for _ in range(40)]
        for stream in mute[::2]:
            stream.sendall(b"GET /join HTTP/1.1\r\nHost: ")
        silent = [held.enter_context(dial(rig)) for _ in range(20)]
        with dial(rig) as flood, pytest.raises(ConnectionClosed):
            flood.send("x" * (1 << 20))
            flood.recv()
        began = time.monotonic()
        with joined(rig, "second", checkpoints=rig.checkpoints_id):
            assert time.monotonic() - began < HELLO_TIMEOUT
            rig.state(phase="staging")
        for connection in silent:
            assert "no hello" in connection.recv(60)
        assert [stream.recv(1) for stream in mute] == [b""] * 40


def test_start_needs_the_token_and_a_quorum(rig):
    rig.state(phase="waiting")
    with pytest.raises(Refusal, match="wrong-token"):
        Client.direct("127.0.0.1", rig.port, command_credentials("another")).order("/start")
    with pytest.raises(Refusal, match="no-credentials"):
        rig.client.anonymous().order("/start")
    refused = rig.cli("start")
    assert refused.returncode == 1 and "Only 1 of the 2 ranks" in refused.stderr


def test_a_command_is_answered_with_the_state_or_with_why_it_cannot_be_followed(rig):
    rig.state(phase="waiting")
    assert rig.client.order("/reopen")["phase"] == "waiting"
    with pytest.raises(Refusal, match="no-quorum"):
        rig.client.order("/start/again")


def test_open_admission_takes_no_token_but_not_a_wrong_one_nor_a_stranger_to_the_roster(tmp_path):
    with Rig(tmp_path, "", window={"open_admission": True}) as rig:
        rig.host("a", token=None)
        rig.state(joined_hosts=1)
        for code, host, token in (("wrong-token", "b", "0" * 32), ("unknown-host", "c", "")):
            with pytest.raises(Refusal, match=code), joined(rig, host, token):
                pass
