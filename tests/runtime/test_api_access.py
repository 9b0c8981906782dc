"""Who gets through to the OpenAI routes, and from where plain HTTP is heard."""

import itertools
import random

import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import api_key_check, client_key, default_api_key
from flodl_runtime.links.callers import Caller
from flodl_runtime.named_keys import MAX_NAMES, NamedKeys
from flodl_runtime.protocol import MAX_MESSAGE, encode
from flodl_runtime.serving.api_keys import ApiKeyGuard

SECRET = client_key("token")
KEY = default_api_key(SECRET)


@pytest.fixture
def named(tmp_path):
    return NamedKeys(tmp_path / "keys.json")


def test_only_the_key_passes(named):
    gate = ApiKeyGuard("token", lambda: None, named)
    wrong = ["", "Bearer", "Bearer é", f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {SECRET}"]
    assert [one for one in wrong if gate.holder(one)] == []
    assert gate.holder(f"bearer {KEY}") == "default"


def test_the_users_own_key_replaces_the_default(named):
    gate = ApiKeyGuard("token", lambda: api_key_check(SECRET, "a-key-of-my-very-own"), named)
    assert not gate.holder("") and not gate.holder(f"Bearer {KEY}")
    assert gate.holder("Bearer a-key-of-my-very-own")


def test_a_revoked_key_stays_refused_when_its_name_is_issued_again(named, tmp_path):
    gate = ApiKeyGuard("token", lambda: None, named)
    assert [named.issue("ci-bot"), named.issue("ci-bot"), named.issue("ci")] == [True, False, True]
    first = gate.key_of("ci-bot")
    assert gate.holder(f"Bearer {first}") == "ci-bot"
    assert not gate.holder(f"Bearer {first.replace('ci-bot', 'ci')}")
    assert [named.revoke("ci-bot"), named.revoke("ci-bot")] == [True, False]
    assert not gate.holder(f"Bearer {first}")
    named.issue("ci-bot")
    restarted = ApiKeyGuard("token", lambda: None, NamedKeys(tmp_path / "keys.json"))
    assert [restarted.holder(f"Bearer {one}") for one in (first, gate.key_of("ci-bot"))] == [None, "ci-bot"]


@pytest.mark.parametrize("name", ["", "default", "fdl-deploy", "a b", "a\n", "-a", "é", "a" * 65])
def test_an_unfit_name_is_refused(named, name):
    for action in (named.issue, named.revoke):
        with pytest.raises(Refusal, match="bad-key-name"):
            action(name)


def test_copies_agree_in_whatever_order_they_merge_and_an_old_one_revives_no_key(tmp_path):
    dice = random.Random(1)
    copies = [NamedKeys(tmp_path / f"{index}.json") for index in range(3)]
    revoked = set()
    for _ in range(200):
        one, other, name = *dice.sample(copies, 2), dice.choice("abc")
        if (roll := dice.random()) < 0.3:
            one.issue(name)
        elif roll < 0.6 and name in one.issues:
            one.revoke(name)
            revoked.add((name, one.issues[name].at))
        else:
            one.merge(other.issues)
    for one, other in itertools.product(copies, copies):
        one.merge(other.issues)
    assert copies[0].issues == copies[1].issues == copies[2].issues
    assert revoked and not revoked & {(name, at) for name, (at, gone) in copies[0].issues.items() if not gone}


def test_the_largest_record_travels_in_messages_that_a_controller_takes(named):
    named.merge({f"{index:064}": (2**33, False) for index in range(MAX_NAMES)})
    assert max(len(encode("keys", keys=part)) for part in named.parts()) < MAX_MESSAGE
    assert sum(map(len, named.parts())) == MAX_NAMES
    with pytest.raises(Refusal, match="5000 names"):
        named.issue("another")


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
