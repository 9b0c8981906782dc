"""Who gets through to the OpenAI routes."""

import pytest
from fastapi import Request

from flodl_modules.module_utils.findings import Refusal
from flodl_modules.module_utils.proof import api_key_check, client_key, default_api_key
from flodl_runtime.controller.gate import Gate

SECRET = client_key("token")
KEY = default_api_key(SECRET)


def passes(gate, peer="127.0.0.1", version="1.1", **headers):
    headers = {"host": "127.0.0.1:1337", **headers}
    raw = [(name.replace("_", "-").encode(), value.encode("latin-1")) for name, value in headers.items()]
    try:
        gate.check(Request({"type": "http", "client": (peer, 5), "headers": raw, "http_version": version}))
    except Refusal as refusal:
        assert refusal.findings[0].code == "wrong-api-key"
        return False
    return True


@pytest.mark.parametrize(
    "caller",
    [
        {},
        {"authorization": "Bearer the-client-insists-on-some-key"},
        {"peer": "::ffff:127.0.0.1"},
        {"peer": "::1", "host": "[::1]:1337"},
        {"host": "localhost:8000", "origin": "http://localhost:8000"},  # the dashboard, through a tunnel
    ],
)
def test_a_program_on_loopback_needs_no_key(caller):
    assert passes(Gate("token", lambda: None), **caller)


@pytest.mark.parametrize(
    "caller",
    [
        {"peer": "192.0.2.1"},
        {"peer": "::ffff:192.0.2.1", "x_forwarded_for": "127.0.0.1"},
        {"origin": "https://example.org"},
        {"origin": "http://127.0.0.1:3000"},
        {"origin": "null"},
        {"host": "example.org:1337", "origin": "http://example.org:1337"},
        {"host": "127.0.0.1.example.org"},
        {"host": ""},
        {"forwarded": "for=192.0.2.1"},
        {"version": "1.0"},
    ],
)
def test_everyone_else_needs_the_key(caller):
    gate = Gate("token", lambda: None)
    wrong = ["", "Bearer", "Bearer é", f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {SECRET}"]
    assert [one for one in wrong if passes(gate, **caller, authorization=one)] == []
    assert passes(gate, **caller, authorization=f"bearer {KEY}")


def test_the_users_own_key_replaces_the_default_and_is_asked_on_loopback_too():
    gate = Gate("token", lambda: api_key_check(SECRET, "a-key-of-my-very-own"))
    assert not passes(gate) and not passes(gate, authorization=f"Bearer {KEY}")
    assert passes(gate, authorization="Bearer a-key-of-my-very-own")
