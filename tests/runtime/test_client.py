"""The client against things that are not a working controller."""

import contextlib
import socket
import ssl
import threading
import time

import pytest

from flodl_modules.module_utils.base.client import Client
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import client_key, fingerprint
from flodl_runtime.links.certificates import command_credentials
from flodl_runtime.links.credentials import host_credentials

from .rig import code_of, free_ports


def reply(status, body):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


def client_of(parts, pause=0.0, *, token="token"):
    def answer(stream):
        with contextlib.suppress(OSError), secured(stream) if token else stream as stream:
            stream.recv(4096)
            for part in parts:
                time.sleep(pause)
                stream.sendall(part)
            stream.shutdown(socket.SHUT_WR)
            while stream.recv(4096):  # the rest of the request
                pass

    def secured(stream):
        context = host_credentials(token).server_context()
        context.verify_mode = ssl.CERT_NONE
        return context.wrap_socket(stream, server_side=True)

    def connect():
        ours, theirs = socket.socketpair()
        threading.Thread(target=answer, args=(theirs,), daemon=True).start()
        return ours

    return Client(connect, command_credentials("token"), timeout=0.5 if pause else 30)


@pytest.mark.parametrize(
    "answer",
    [
        b"SSH-2.0-OpenSSH_9.6\r\n",
        reply(404, b"<html>"),
        reply(200, b"<html>"),
        reply(200, b"[]"),
        reply(200, b'{"status": "ok"}'),
        reply(200, b'{"refusal": 1}'),
        reply(200, b"[" * 5000),
    ],
    ids=range(7),
)
def test_another_program_is_not_a_controller(answer):
    for ask in (Client.state, lambda client: next(client.generate(prompt="a"))):
        with pytest.raises(Refusal) as caught:
            ask(client_of([answer]))
        assert code_of(caught) == "not-a-controller"


@pytest.mark.parametrize(
    ("parts", "pause"), [([], 0), ([b""], 5), ([b"HTTP/1.1 200 OK\r\n", *[b"x"] * 1000], 0.1)], ids=range(3)
)
def test_closing_silence_and_a_trickle_count_as_unreachable(parts, pause):
    with pytest.raises(Refusal) as caught:
        client_of(parts, pause).state()
    assert code_of(caught) == "controller-unreachable"


@pytest.mark.parametrize(("token", "code"), [(None, "not-a-controller"), ("another", "wrong-token")])
def test_what_cannot_prove_the_token_is_not_believed(token, code):
    with pytest.raises(Refusal) as caught:
        client_of([reply(200, b'{"phase": "training", "members": []}')], token=token).state()
    assert code_of(caught) == code


def test_a_closed_port_is_named():
    (port,) = free_ports(1)
    with pytest.raises(Refusal, match=f"127.0.0.1:{port}") as caught:
        Client.direct("127.0.0.1", port).state()
    assert code_of(caught) == "controller-unreachable"


def test_keys_are_derived_the_same_way_in_every_release():
    assert client_key("token\n") == "0fbc69919ccfcc2142f6636a63c948668f37b82f9647ad0fe3e0e49792dee01d"
    assert fingerprint("token") == "c4fa720a"
