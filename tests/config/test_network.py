"""`deploy.network` and `deploy.wireguard`."""

import re
from pathlib import Path

import pytest

from .samples import codes, pipeline

NODES = pipeline("ssh: h1", "addr: 'h2:9100', ssh: h2")
TORCH = "deploy: {network: wireguard, workload: torch, controller: {host: h1}}\n"


def test_the_controller_moves_to_the_private_network_and_nodes_keep_their_names(load):
    block = "{subnet: 10.9.8.0/24, port: 4000, public_address: gate.example.org}"
    cluster = load(NODES + f"deploy: {{network: wireguard, wireguard: {block}}}")

    assert (cluster.controller.address, cluster.controller.bind) == ("10.9.8.1", "10.9.8.1")
    assert (cluster.network.endpoints, cluster.network.port) == (("h1", "gate.example.org"), 4000)
    assert [node.addr for node in cluster.pipeline.nodes] == ["h1:9100", "h2:9100"]
    assert load(TORCH + "join: {bin: t.py}").join.controller.startswith("10.")


@pytest.mark.parametrize(
    "subnet", ["10.0.0.0/8", "10.0.0.0/25", "10.0.0.1/24", "8.8.0.0/16", "fd00::/64", "lan"]
)
def test_a_subnet_must_be_private_and_of_a_fit_size(errors, subnet):
    found = errors(NODES + f"deploy: {{network: wireguard, wireguard: {{subnet: '{subnet}'}}}}")
    assert codes(found) == ["bad-value"]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("deploy: {network: wireguard}\njoin: {bin: /t, ssh: {target: ctl}}", "conflict"),
        (TORCH + "join: {bin: t.py, ssh: {target: h1}}", "conflict"),
        (TORCH + "join: {bin: t.py, controller: 'h1:1337'}", "conflict"),
        (NODES + "deploy: {network: wireguard, port: 21822}", "duplicate-address"),
    ],
)
def test_what_would_not_use_the_network_is_refused(errors, text, code):
    assert code in codes(errors(text))


def test_settings_without_the_network_are_not_ignored_in_silence(load):
    assert codes(load(NODES + "deploy: {wireguard: {port: 4000}}").notices) == ["no-effect"]


@pytest.mark.parametrize(("network", "trusted"), [("host", False), ("trusted", True), ("wireguard", True)])
def test_a_network_is_trusted_only_where_the_file_says_so_or_it_is_ours(load, network, trusted):
    cluster = load(NODES + f"deploy: {{network: {network}}}")
    assert (cluster.trusted_network, cluster.notices) == (trusted, ())
    assert not load(NODES).trusted_network


def test_trust_that_flodls_own_workload_would_not_heed_is_not_ignored_in_silence(load):
    assert "no-effect" in codes(load("deploy: {network: trusted}\njoin: {bin: /t, ssh: {target: c}}").notices)


def test_an_interface_of_the_users_own_gives_way_with_a_warning(load):
    cluster = load(NODES + "deploy: {network: wireguard, env: {GLOO_SOCKET_IFNAME: eth0}}")
    assert codes(cluster.notices) == ["no-effect"]
    assert cluster.service_env(cluster.hosts[0])["GLOO_SOCKET_IFNAME"] == cluster.network.interface


def test_the_pages_example_loads(load):
    page = (Path(__file__).parents[2] / "docs/network.md").read_text()
    cluster = load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    assert (cluster.notices, cluster.controller.address in page) == ((), True)
