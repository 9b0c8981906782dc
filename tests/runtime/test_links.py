"""Links between stages, on loopback: what travels, who is let in, and when NCCL takes over."""

import contextlib
import os
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from torch.distributed import ProcessGroupGloo

from flodl_modules.module_utils.base.address import listen
from flodl_runtime.links.credentials import host_credentials
from flodl_runtime.stage import links, nccl
from flodl_runtime.stage.links import LinkDown, LinkSettings, Rendezvous
from flodl_runtime.stage.listener import MAX_PENDING, LinkListener, greeting

from .rig import TOKEN, Recorder, Rig

pytestmark = pytest.mark.slow
OTHER_TOKEN = "the-token-of-another-cluster"


class End:
    def __init__(self, token=TOKEN):
        server, credentials = listen("127.0.0.1", 0), host_credentials(token)
        self.port = server.getsockname()[1]
        listener = LinkListener(server, credentials.server_context())
        self.rendezvous = Rendezvous(listener, credentials.client_context())


@pytest.fixture(scope="module")
def end():
    return End()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def terms(key="1-key", **changes):
    return replace(LinkSettings(key, 30, torch.device("cpu"), False, threading.Event()), **changes)


def linked(end, pool, port=None, sender=None, receiver=None):
    accepted = pool.submit(end.rendezvous.accept, receiver or terms())
    return end.rendezvous.connect("127.0.0.1", port or end.port, sender or terms()), accepted.result()


def passes(sender, receiver, pool, tensor):
    received = pool.submit(receiver.receive, *tensor.shape)
    sender.send(tensor)
    return torch.equal(received.result().cpu(), tensor.cpu())


@contextlib.contextmanager
def strangers(port, count):
    """Connections that stay silent, send garbage, or stop within a TLS record."""
    with contextlib.ExitStack() as held:
        for number in range(count):
            stream = held.enter_context(socket.create_connection(("127.0.0.1", port), 30))
            with contextlib.suppress(OSError):
                stream.sendall((b"", os.urandom(300), b"\x16\x03\x01\x02\x00\x01")[number % 3])
        yield


def test_tensors_arrive_whole_and_cannot_be_read_on_the_way(end, pool):
    path, large = Recorder(end.port), torch.randn(256, 8192)
    sender, receiver = linked(end, pool, path.port)

    assert all(passes(sender, receiver, pool, one) for one in (large[:1], large, large[:3, :5].T))

    path.close()
    wire = b"".join(path.sent)
    assert len(wire) > large.nbytes
    assert not any(secret in wire for secret in (large[0, :4].numpy().tobytes(), greeting("1-key")))


def test_a_sender_may_come_before_its_receiver_has_heard_of_the_epoch(end, pool):
    early = pool.submit(end.rendezvous.connect, "127.0.0.1", end.port, terms())
    time.sleep(0.3)
    receiver = end.rendezvous.accept(terms())
    assert passes(early.result(), receiver, pool, torch.ones(1, 4))


def test_a_holder_of_the_token_with_another_epochs_key_does_not_take_the_link(end, pool):
    accepted, stale = pool.submit(end.rendezvous.accept, terms("2-key")), terms("1-key")
    threading.Timer(1, stale.abandoned.set).start()
    with pytest.raises(LinkDown, match="did not take the link"):
        end.rendezvous.connect("127.0.0.1", end.port, stale)

    sender = end.rendezvous.connect("127.0.0.1", end.port, terms("2-key"))
    assert passes(sender, accepted.result(), pool, torch.ones(1, 4))


@pytest.mark.parametrize("token", [None, OTHER_TOKEN])
def test_the_right_key_without_the_token_does_not_take_the_link(end, pool, token):
    context = host_credentials(token).client_context() if token else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    accepted = pool.submit(end.rendezvous.accept, terms())
    time.sleep(0.1)

    with (
        contextlib.suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(socket.create_connection(("127.0.0.1", end.port), 30)) as stream,
    ):
        stream.sendall(greeting("1-key"))
        assert stream.recv(1) == b""

    sender = end.rendezvous.connect("127.0.0.1", end.port, terms())
    assert passes(sender, accepted.result(), pool, torch.ones(1, 4))


def test_a_sender_gives_nothing_to_a_node_of_another_cluster(end, pool):
    other, theirs = End(OTHER_TOKEN), terms()
    pool.submit(other.rendezvous.accept, theirs)
    with pytest.raises(LinkDown, match="does not hold the token"):
        end.rendezvous.connect("127.0.0.1", other.port, terms())
    theirs.abandoned.set()


def test_strangers_neither_keep_a_link_from_forming_nor_use_up_open_files(end, pool):
    accepted, before = pool.submit(end.rendezvous.accept, terms()), len(os.listdir("/dev/fd"))
    with strangers(end.port, 300):
        sender = end.rendezvous.connect("127.0.0.1", end.port, terms())
        assert len(os.listdir("/dev/fd")) <= before + 300 + MAX_PENDING + 3
        assert passes(sender, accepted.result(), pool, torch.ones(1, 4))


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16])
def test_hidden_states_travel_in_the_senders_type(end, pool, kind):
    sender, receiver = linked(end, pool, sender=terms(state_type=kind))
    states = torch.randn(3, 7).to(kind)
    sender.send(states)
    torch.testing.assert_close(receiver.receive(3, 7), states, rtol=0, atol=0)


def test_a_wait_ends_with_the_neighbour_the_epoch_or_its_patience(end, pool):
    sender, receiver = linked(end, pool)
    sender.close()
    with pytest.raises(LinkDown, match="closed the connection"):
        receiver.receive(1, 4)

    sender, receiver = linked(end, pool, receiver=(ended := terms()))
    ended.abandoned.set()
    with pytest.raises(LinkDown, match="nothing passed for 0 s"):
        receiver.receive(1, 4)

    sender, receiver = linked(end, pool, sender=terms(patience=1))
    with pytest.raises(LinkDown, match="nothing passed for 1 s"):
        sender.send(torch.zeros(2048, 8192))


class GlooChannel:
    """Stands in for NCCL, which needs two GPUs. Its ends meet through the store in the same way."""

    def __init__(self, store, rank, device, ip):
        options = ProcessGroupGloo._Options()
        options._timeout = timedelta(seconds=3)
        options._devices = [ProcessGroupGloo.create_device(hostname=ip, lazy_init=False)]
        self._group, self._rank = ProcessGroupGloo(store, rank, 2, options), rank

    def close(self):
        self._group = None

    def move(self, tensor, seconds, abandoned):
        (self._group.recv if self._rank else self._group.send)([tensor], 1 - self._rank, 0).wait()


@pytest.mark.parametrize(
    ("gpus", "one_host", "trusted", "broken", "tries"),
    [
        ("ab", True, False, (), 4),
        ("ab", False, True, (), 4),
        ("ab", False, False, (), 0),
        ("aa", True, True, (), 0),
        ("a-", True, True, (), 0),
        ("-b", True, True, (), 0),
        ("ab", True, True, (1,), 2),  # a failure is not repeated
    ],
)
def test_both_ends_use_nccl_or_neither_and_across_hosts_only_on_a_trusted_network(
    end, pool, monkeypatch, gpus, one_host, trusted, broken, tries
):
    tried = []

    def channel(store, rank, device, ip):
        tried.append(rank)
        if rank in broken:
            raise RuntimeError("no route")
        return GlooChannel(store, rank, device, ip)

    monkeypatch.setattr(nccl, "Channel", channel)
    monkeypatch.setattr(nccl, "_failed", set())
    monkeypatch.setattr(nccl, "identity", lambda device: gpus[device.index].strip("-"))
    monkeypatch.setattr(links, "is_ours", lambda ip: one_host)
    for _ in range(2):
        both = [terms(device=torch.device("cpu", index), trusted_network=trusted) for index in (0, 1)]
        sender, receiver = linked(end, pool, None, *both)
        assert [link._channel is not None for link in (sender, receiver)] == [tries == 4] * 2
        assert passes(sender, receiver, pool, torch.randn(2, 8))
        receiver.close()
        assert not (receiver._channel and receiver._channel._group)
    assert len(tried) == tries


def test_nccl_within_one_host_stays_on_loopback_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    assert nccl.settings_for("127.0.0.1").items() >= {("NCCL_SOCKET_IFNAME", "=lo"), ("NCCL_NET", "Socket")}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_moves_a_tensor_between_two_gpus(end, pool):
    both = [terms(device=torch.device("cuda", index)) for index in (0, 1)]
    sender, receiver = linked(end, pool, None, *both)
    assert sender._channel and passes(sender, receiver, pool, torch.randn(2, 8, device="cuda:0"))


def test_a_stage_listens_on_its_one_port_and_serves_among_strangers(tiny, tmp_path):
    with Rig(tmp_path, tiny, [0, 3, 6]) as rig:
        answer, epoch = rig.start().ask(), rig.serving()["epoch"]
        sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        for stage, addr in zip(rig.stages.values(), rig.addrs, strict=True):
            assert [row.split()[3] for row in sockets if f"pid={stage.popen.pid}," in row] == [addr]

        with strangers(rig.ports[1], 300):
            assert (rig.ask(), rig.serving()["epoch"]) == (answer, epoch)
            rig.controller.kill()
            rig.start_controller()
            rig.serving()
            assert rig.ask() == answer
        assert "Traceback" not in rig.stages[1].log
