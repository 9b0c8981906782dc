"""The hub's leases, its protocol and the choice of paths, with no interface."""

import base64
import contextlib
import ipaddress
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_modules.module_utils.base.address import own_address
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.network import install, role, spoke
from flodl_modules.module_utils.network.device import Peer
from flodl_modules.module_utils.network.hub import SILENCE, Leases
from flodl_modules.module_utils.network.settings import NetworkSettings, default_subnet

SUBNET = "10.9.8.0/24"


def request(number, host=None, **more):
    key = base64.b64encode(number.to_bytes(32, "big")).decode()
    return {"key": key, "host": host or f"h{number}", "addresses": [], **more}


def code_of(work):
    with pytest.raises(Refusal) as caught:
        work()
    return caught.value.findings[0].code


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.none() | st.ip_addresses(network="10.9.8.0/23")), max_size=30
    )
)
def test_addresses_are_distinct_usable_and_kept_across_a_restart(hosts):
    settings, leases = NetworkSettings("c", "h", SUBNET, 1, 1380, True, []), Leases(SUBNET, [], 0)
    requests = [request(n, name, address=wish and str(wish)) for n, (name, wish) in enumerate(hosts)]
    addresses = [leases.renew(one, 0).address for one in requests]

    assert len(set(addresses)) == len(hosts)
    for address in map(ipaddress.IPv4Address, addresses):
        assert settings.network[1] < address < settings.enrolment_network[0]
    again = Leases(SUBNET, leases.to_json(), 5)
    assert [again.renew(one, 5).address for one in reversed(requests)] == addresses[::-1]


def test_a_hub_that_lost_its_book_gives_a_host_the_address_it_had():
    assert Leases(SUBNET, [], 0).renew(request(1, address="10.9.8.77"), 0).address == "10.9.8.77"


def test_a_full_network_refuses_until_a_host_has_been_silent_for_long():
    leases = Leases(SUBNET, [], 0)
    first, *_ = [leases.renew(request(n), n) for n in range(126)]
    assert code_of(lambda: leases.renew(request(999), 200)) == "network-full"

    leases.expire(SILENCE + 0.5)
    assert first.key not in leases.active()
    assert leases.renew(request(999), SILENCE).address == first.address


@pytest.mark.parametrize(
    "bad",
    [None, [], {}, {"key": "remove"}, {"key": "A" * 42 + "B="}, {"host": "a\nb"}, {"host": 7}]
    + [{"addresses": one} for one in (["h1"], ["fe80::1%a b"], 7)],
)
def test_a_malformed_request_gets_no_lease(bad):
    leases = Leases(SUBNET, [], 0)
    assert code_of(lambda: leases.renew({**request(1), **bad} if bad else bad, 0)) == "bad-request"
    assert leases.to_json() == []


def exchange(ours, theirs, serve, message):
    spoke, hub = socket.socketpair()

    def attend():
        with hub, contextlib.suppress(Refusal, OSError):
            role.answer(hub, theirs, serve)

    threading.Thread(target=attend).start()
    with spoke:
        return role.ask(spoke, ours, message)


def test_the_hub_serves_only_a_short_request_that_proves_the_secret():
    served = []

    def serve(message):
        served.append(message)
        return {"got": message}

    assert code_of(lambda: exchange("a", "b", serve, 1)) == "wrong-token"
    with pytest.raises(ConnectionError):
        exchange("a", "a", serve, "x" * role.MAX_REQUEST)
    assert exchange("a", "a", serve, 2) == {"got": 2}
    assert served == [2]


class Peers(dict):
    """WireGuard's table of peers, in which a handshake succeeds at the endpoints in `open`."""

    open = ()

    def set_peer(self, key, *, routes=None, endpoint=None, keepalive=False):
        old = self.get(key, Peer(None, "", 0))
        endpoint = endpoint or old.endpoint
        self[key] = Peer(endpoint, routes or old.routes, int(endpoint in self.open))

    def drop_peer(self, key):
        del self[key]


def member(key, *addresses, seen_at=None):
    place = {"seen_at": seen_at or addresses[0], "nat": seen_at is not None}
    return {"key": key, "host": key, "address": key, "addresses": list(addresses), **place}


def history(members, *open_endpoints, echoing=True, ticks=60):
    peers = Peers()
    peers.open = open_endpoints
    chooser = spoke.Paths(peers, 1, lambda address: None)
    echoes = {"b"} if echoing else set()
    return [chooser.reconcile(tick, "a", members, dict(peers), echoes)["b"]["path"] for tick in range(ticks)]


def test_a_peers_second_address_is_tried_when_its_first_gives_no_handshake():
    assert history([member("a", "x"), member("b", "y", "z")], "z:1")[-1] == "direct"


def test_hosts_behind_one_nat_meet_and_one_alone_behind_it_is_relayed():
    inside = member("a", "x", seen_at="router")
    assert history([inside, member("b", "y", seen_at="router")], "y:1")[-1] == "direct"
    assert set(history([inside, member("b", "y")], "y:1")) == {"relayed"}


def test_a_path_that_carries_handshakes_and_no_data_is_given_up_for_long():
    seen = history([member("a", "x"), member("b", "y")], "y:1", echoing=False, ticks=300)
    assert 0 < seen.count("direct") <= spoke.SILENCE + 1
    assert seen[-1] == "relayed"


def test_a_service_never_falls_back_from_the_private_address():
    assert code_of(lambda: own_address("%flodl-absent", ["127.0.0.1"])) == "network-down"


def test_clusters_of_different_names_have_different_subnets():
    assert len({default_subnet(name) for name in ("default", "lab", "prod", "test")}) == 4


@pytest.mark.skipif(not shutil.which("wg"), reason="needs wireguard-tools")
def test_trying_one_token_against_a_recorded_enrolment_takes_scrypts_memory():
    script = """
import pathlib
from flodl_modules.module_utils.network import role
def peak():
    return int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10
before = peak()
role._keys("a guess", "default", role.HUB)
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) >= 30


def test_the_services_archive_holds_all_that_it_imports(tmp_path):
    (tmp_path / "network.pyz").write_bytes(install.zipapp())
    script = "import sys; sys.path.insert(0, 'network.pyz'); import flodl.network.daemon"
    assert subprocess.run([sys.executable, "-IS", "-c", script], cwd=tmp_path).returncode == 0
