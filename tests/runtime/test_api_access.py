"""Who gets through to the OpenAI routes, and from where plain HTTP is heard."""

import pytest

from flodl_modules.module_utils.base.proof import api_key_check, client_key, default_api_key
from flodl_runtime.links.callers import Caller
from flodl_runtime.serving.wire import ApiKeyGuard

SECRET = client_key("token")
KEY = default_api_key(SECRET)


def test_only_the_key_passes():
    gate = ApiKeyGuard("token", lambda: None)
    wrong = ["", "Bearer", "Bearer é", f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {SECRET}"]
    assert [one for one in wrong if gate.accepts(one)] == []
    assert gate.accepts(f"bearer {KEY}")


def test_the_users_own_key_replaces_the_default():
    gate = ApiKeyGuard("token", lambda: api_key_check(SECRET, "a-key-of-my-very-own"))
    assert not gate.accepts("") and not gate.accepts(f"Bearer {KEY}")
    assert gate.accepts("Bearer a-key-of-my-very-own")


@pytest.mark.parametrize(
    "ip",
    ["127.0.0.1", "::1", "10.1.2.3", "172.16.0.9", "192.168.1.2", "100.64.0.7", "fd00::1", "fe80::1%eth0"],
)
def test_plain_http_is_heard_from_loopback_and_private_addresses(ip):
    assert not Caller(ip).is_exposed


@pytest.mark.parametrize("ip", ["11.0.0.1", "172.32.0.1", "2400::1"])
def test_a_public_address_must_encrypt(ip):
    assert Caller(ip).is_exposed
    assert not Caller(ip, https=True).is_exposed and not Caller(ip, cluster_tls=True).is_exposed
