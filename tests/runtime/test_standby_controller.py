"""Two controllers, two stages and a standby for the first stage, as real processes on loopback."""

import contextlib
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from flodl_deploy.cli import controller as commands
from flodl_deploy.cli.commands import key as key_command
from flodl_deploy.config import Cluster, Controller
from flodl_modules.action.verdict import standby_note
from flodl_modules.module_utils.base.client import Client
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.port import Port
from flodl_modules.module_utils.joining import await_contact
from flodl_runtime.links.certificates import command_credentials
from flodl_runtime.named_keys import NamedKeys

from .rig import API_KEY, STATE_SCHEMA, TOKEN, Proxy, Rig, free_ports, until

pytestmark = pytest.mark.slow
ASK = {"model": "test", "prompt": "Hello", "max_tokens": 8, "temperature": 0}
CONNECTION_LOST = (OSError, http.client.HTTPException)


class Cable(Proxy):
    """While it is cut, nothing passes and no end is told."""

    def __init__(self, port):
        self.whole = threading.Event()
        self.whole.set()
        super().__init__(port)

    def carry(self, near, far):
        for ends in ((near, far), (far, near)):
            threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(65536)) and self.whole.wait():
                sink.sendall(data)
        self.whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class Pair(Rig):
    """Each stage and each controller reaches a controller through a cable of its own."""

    def __init__(self, folder, model):
        super().__init__(folder, model, [0, 2, 6], standbys=[0], max_ram=1, heartbeat_timeout=4, context=8192)
        self.places = free_ports(2)
        self.clients = [Client.direct("127.0.0.1", one, command_credentials(TOKEN)) for one in self.places]
        self.cables = {(who, to): Cable(self.places[to]) for who in (0, 1, 2, "peer") for to in (0, 1)}
        self.controllers, self.kept = {}, {}

    def __exit__(self, *error):
        super().__exit__(*error)
        for one in (*self.cables.values(), *self.kept.values()):
            one.close()

    def _end(self, who, to):
        return {"address": "127.0.0.1", "port": self.cables[who, to].port}

    def boot(self, which, **changes):
        """The test keeps the port, as the agent does."""
        self.kept_port = self.kept.setdefault(which, Port.new())
        self.kept_port.open("127.0.0.1", self.places[which])
        settings = {
            "port": self.places[which],
            "state_dir": str(self.folder / f"state-{which}"),
            "controllers": [{"host": f"c{to}", **self._end("peer", to)} for to in (0, 1)],
            "is_first": which == 0,
        }
        self.controllers[which] = self.start_controller(**settings | changes)

    def crash(self, which):
        self.controllers[which].kill()
        self.kept.pop(which).close()

    def start_stage(self, index, **changes):
        controller = {**self._end(index, 0), "standby": self._end(index, 1)}
        return super().start_stage(index, controller=controller, **changes)

    @contextlib.contextmanager
    def cut(self, *cables):
        for cable in cables:
            self.cables[cable].whole.clear()
        try:
            yield
        finally:
            for cable in cables:
                self.cables[cable].whole.set()

    def stages_at(self, which):
        with contextlib.suppress(Refusal):
            return self.clients[which].standing()["standing"]["stages"]

    def view(self, which):
        """What a client of that controller is shown."""
        with contextlib.suppress(Refusal):
            STATE_SCHEMA.validate(state := self.clients[which].state())
            return state
        return {"serving": False, "members": [], "holding": None, "controllers": []}

    def settle(self):
        """Until one controller has all three stages and both addresses show that. Returns which."""

        def is_settled():
            views = [self.view(which) for which in (0, 1)]
            roles = [{one["state"] for one in view["controllers"]} for view in views]
            whole = all(one["serving"] and len(one["members"]) == 3 and not one["holding"] for one in views)
            return whole and roles == [{"active", "standby"}] * 2

        until(is_settled)
        return int(self.stages_at(1) == 3)

    def send(self, which, key=API_KEY, *, secure=False, padding=0):
        place = "127.0.0.1", self.places[which]
        if secure:
            connection = http.client.HTTPSConnection(*place, timeout=120, context=self.https_context())
        else:
            connection = http.client.HTTPConnection(*place, timeout=120)
        body = json.dumps(ASK) + " " * padding
        connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {key}"})
        return connection

    def answer(self, which, key=API_KEY, **how):
        """The first reply that is not a passing failure, as a client that retries gets it."""

        def attempt():
            with contextlib.suppress(*CONNECTION_LOST):
                found = reply(self.send(which, key, **how))
                return found[0] != 503 and found

        return until(attempt)


def reply(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        body = json.loads(response.read())
    return response.status, body["choices"][0]["text"] if response.status == 200 else body["error"]["code"]


@pytest.fixture(scope="module")
def started(tiny, tmp_path_factory):
    with Pair(tmp_path_factory.mktemp("pair"), tiny) as pair:
        for which in (0, 1):
            pair.boot(which)
        until(lambda: (pair.stages_at(0), pair.stages_at(1)) == (0, 0))
        for index in range(3):
            pair.start_stage(index)
        pair.usual = pair.answer(pair.settle())
        assert pair.usual[0] == 200
        yield pair


@pytest.fixture
def pair(started):
    started.active = started.settle()
    started.other = 1 - started.active
    return started


def test_the_standby_passes_requests_on_with_their_callers_rights(pair):
    assert pair.stages_at(pair.other) == 0
    assert [pair.answer(pair.other, secure=secure) for secure in (False, True)] == [pair.usual] * 2
    assert pair.answer(pair.other, padding=2_000_000) == pair.usual
    assert pair.answer(pair.other, "guess", padding=2_000_000) == (401, "invalid_api_key")
    assert list(pair.clients[pair.other].generate(prompt="Hello", max_tokens=3))[-1]["done"]
    with pytest.raises(Refusal, match="only for the cluster's own"):
        pair.clients[pair.other].anonymous().order("/hold")


def test_a_deploy_finds_the_controller_that_does_not_reach_the_other(pair):
    clients = {str(which): client for which, client in enumerate(pair.clients)}
    assert await_contact(clients, 60) == []
    with pair.cut(("peer", pair.other)):
        until(lambda: await_contact(clients, 0) == [str(pair.active)])

    cluster = Cluster(Path(), controller=Controller("a", "0", standby=Controller("b", "1")))
    with pytest.raises(Refusal, match=r"(?s)controller at 1 does not.*Let a and b through .* port 1337"):
        standby_note(cluster, ["1"], ["a", "b"])
    assert standby_note(cluster, ["1"], ["a"]).endswith("b is outside --limit")


def test_a_client_that_leaves_the_standby_ends_its_request(pair):
    before = pair.controllers[pair.active].log.count("POST '/generate'")
    stream = pair.clients[pair.other].generate(prompt="Hello", max_tokens=8000, temperature=1.0)
    next(stream)
    stream.close()
    until(lambda: not pair.view(pair.active)["requests"]["running"])
    until(lambda: pair.controllers[pair.active].log.count("POST '/generate'") > before)
    assert "generated_tokens=8000" not in pair.controllers[pair.active].log


def test_the_other_takes_over_with_a_standby_stage_and_the_keys_and_nothing_fails_back(pair):
    lost, heir = pair.active, pair.other
    with pair.cut(("peer", 0), ("peer", 1)):  # so only the stages can carry the keys
        ada, bob = (pair.clients[lost].keys("PUT", name)["key"] for name in ("ada", "bob"))
        dead = pair.addrs.index(pair.view(lost)["stages"][0]["addr"])
        pair.stages[dead].kill()
        pair.crash(lost)

        assert pair.answer(heir, ada) == pair.usual
        assert pair.view(heir)["stages"][0]["addr"] == pair.addrs[2 - dead]
        pair.clients[heir].keys("DELETE", "ada")
        until(lambda: NamedKeys(pair.stages[1].folder / "progress.keys").issues["ada"].revoked)
        pair.boot(lost)
        pair.start_stage(dead)
        until(lambda: pair.stages_at(lost) == 0 and pair.stages_at(heir) == 3)

        with pair.controllers[heir].frozen():
            until(lambda: pair.view(lost)["serving"])
            assert [pair.answer(lost, key) for key in (ada, bob)] == [(401, "invalid_api_key"), pair.usual]

    assert pair.settle() == lost
    assert pair.answer(heir, bob) == pair.usual


def test_a_request_at_the_standby_waits_for_the_stages_of_a_silent_controller(pair):
    everyone = [(who, pair.active) for who in (0, 1, 2, "peer")]
    with pair.cut(*everyone, ("peer", pair.other)):
        assert reply(pair.send(pair.other)) == pair.usual
        until(lambda: not pair.view(pair.active)["serving"] and pair.stages_at(pair.active) == 0)
    assert pair.settle() == pair.other


def test_a_stage_that_is_cut_off_serves_only_the_controller_that_it_reaches_and_then_returns(pair):
    stray = pair.addrs.index(pair.view(pair.active)["stages"][0]["addr"])
    with pair.cut((stray, pair.active), ("peer", 0), ("peer", 1)):
        until(lambda: (pair.stages_at(pair.active), pair.stages_at(pair.other)) == (2, 1))
        assert pair.answer(pair.active) == pair.usual
        assert [one["addr"] for one in pair.view(pair.other)["members"]] in ([], [pair.addrs[stray]])
        assert pair.addrs[stray] not in [one["addr"] for one in pair.view(pair.active)["members"]]
        assert not pair.view(pair.other)["serving"]
    assert pair.settle() == pair.active


def test_the_standby_passes_requests_on_though_a_stage_can_reach_only_it(pair):
    stray = pair.addrs.index(pair.view(pair.active)["stages"][0]["addr"])
    with pair.cut((stray, pair.active)):
        until(lambda: (pair.stages_at(pair.active), pair.stages_at(pair.other)) == (2, 1))
        assert pair.answer(pair.other) == pair.usual
    pair.settle()


def test_stages_that_cannot_serve_move_to_the_one_that_cannot_come_to_them(pair):
    with pair.cut((1, pair.active)):  # the stage with no standby
        until(lambda: pair.stages_at(pair.other) == 3)
        assert [pair.answer(which) for which in (0, 1)] == [pair.usual] * 2
    assert pair.settle() == pair.other


def test_commands_ask_the_controller_with_the_stages_though_the_other_answers_first(pair, monkeypatch):
    each = [SimpleNamespace(which=which) for which in (0, 1)]
    cluster = SimpleNamespace(controller=SimpleNamespace(each=each, standby=each[1]))
    answered = threading.Event()

    @contextlib.contextmanager
    def client_of(_cluster, controller, _credentials):
        if controller.which == pair.active:
            answered.wait(60)
        yield pair.clients[controller.which].anonymous()
        answered.set()

    monkeypatch.setattr(commands, "_client_of", client_of)
    assert commands.answering(cluster).which == pair.active


def test_a_key_is_revoked_at_each_controller_and_one_that_is_missed_is_named(pair, monkeypatch, capsys):
    each = [SimpleNamespace(host=host, client=one) for host, one in enumerate(pair.clients)]
    each.insert(0, SimpleNamespace(host="dead", client=Client.direct("127.0.0.1", free_ports(1)[0])))
    monkeypatch.setattr(
        key_command, "controller_client", lambda _, asks, at: contextlib.nullcontext(at.client)
    )
    secret = pair.clients[pair.active].keys("PUT", "eve")["key"]

    assert key_command.revoke_at_each(SimpleNamespace(controller=SimpleNamespace(each=each)), "eve")[
        "changed"
    ]

    assert [pair.answer(which, secret) for which in (0, 1)] == [(401, "invalid_api_key")] * 2
    assert "if dead serves, the key holds there" in capsys.readouterr().err


def test_a_deploy_restarts_both_and_the_active_one_keeps_its_stages_and_both_their_requests(pair):
    def stop(which):
        pair.controllers[which].popen.terminate()
        assert pair.controllers[which].popen.wait(60) == 0

    active = pair.clients[pair.active]
    active.order("/hold")
    active.drain()
    waiting = [pair.send(pair.active)]
    until(lambda: active.drain()["holding"]["requests"] == 1)
    stop(pair.active)
    waiting.append(pair.send(pair.other))
    until(lambda: (pair.view(pair.other)["holding"] or {}).get("requests") == 1)
    stop(pair.other)
    waiting.append(pair.send(pair.other))
    with ThreadPoolExecutor() as pool:
        replies = pool.map(reply, waiting)
        for which in (0, 1):
            pair.boot(which)
        until(lambda: pair.stages_at(pair.active) == 3)
        pair.clients[pair.active].order("/release")

        assert list(replies) == [pair.usual] * 3
    assert pair.settle() == pair.active
