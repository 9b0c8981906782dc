"""Listeners on loopback, and the judgements that need more hosts or other clocks than a bed has."""

import json
import os
import socket

import pytest

from flodl_deploy.probe.cards import compare, order_for
from flodl_deploy.probe.flows import judge_flows
from flodl_modules.module_utils.probe.dial import Line, dial_all
from flodl_modules.module_utils.probe.survey import survey
from tests.bed.process import wait_until


def card(**own):
    network = {"address": "10.0.0.1", "interface": "eth0", "ephemeral_ports": [32768, 60999]}
    plain = dict.fromkeys(("vendor", "nccl", "torch", "variant", "data", "checkpoints", "tunnels"))
    reach = {"key": "k", "port": 40000, "address": "10.0.0.1", "network": network, "ports": [], "called": {}}
    return plain | reach | {"listens_on": "ephemeral", "stages": []} | own


def verdicts(key, *values, **first):
    cards = {f"h{number}": card(**{key: value}) for number, value in enumerate(values, 1)}
    cards["h1"] |= first
    return {
        name: [(one.code, one.severity) for one in found]
        for name in cards
        if (found := compare(name, cards, []))
    }


def test_f16_only_the_odd_host_is_named_and_a_patch_level_only_warns():
    assert verdicts("nccl", "2.20.5", "2.19.3", "2.19.3", "2.19.3") == {"h1": [("nccl-differs", "error")]}
    assert verdicts("nccl", "2.19.3", "2.19.4", None) == {"h2": [("nccl-differs", "warning")]}


def test_two_vendors_are_an_error_unless_a_tunnel_rules_nccl_out():
    assert verdicts("vendor", "nvidia", "amd") == {"h2": [("vendor-differs", "error")]}
    assert verdicts("vendor", "nvidia", "amd", tunnels=True) == {"h2": [("vendor-differs", "warning")]}


def test_another_libtorch_version_warns_and_another_variant_is_only_noted():
    assert verdicts("torch", "2.10.0", "2.9.1", "2.10.0") == {"h2": [("libtorch-differs", "warning")]}
    assert verdicts("variant", "cu128", "cu126") == {"h2": [("libtorch-differs", "notice")]}


def clock_findings(*offsets):
    pairs = [{"to": f"p{n}", "rtt_ms": 1.0, "clock_offset_s": offset} for n, offset in enumerate(offsets)]
    return [one.cause for one in judge_flows({"host": "h", "pairs": pairs}, {"h": card()})]


def test_skew_is_laid_on_the_host_that_differs_from_most():
    assert clock_findings(90.0, 90.1) == ["This host's clock is 90.0 s behind that of p0, p1."]
    assert clock_findings(0.01, -90.0) == []


def test_a_peer_that_has_not_been_probed_yet_is_never_green():
    (finding,) = judge_flows({"host": "h", "pairs": []}, {"h": card(), "slow": None})

    assert (finding.code, finding.severity) == ("pairs-unchecked", "error")


@pytest.mark.parametrize(("hosts", "measured"), [(32, 31), (33, 6), (200, 8)])
def test_every_pair_is_called_and_past_32_hosts_bandwidth_is_sampled(hosts, measured):
    cards = {f"h{number}": card() for number in range(hosts)}

    peers = order_for("h5", cards, bandwidth=True)["peers"]

    assert {peer["host"] for peer in peers} == set(cards) - {"h5"}
    assert sum(peer["bandwidth"] for peer in peers) == measured


def start(machine, seconds, **request):
    place = {"root": str(machine.root), "home": str(machine.home), "env": machine.env}
    return survey({"training": False, "address": "127.0.0.1", "listen": seconds, **place, **request})[
        "listener"
    ]


def is_open(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


def test_a_listener_that_is_never_told_to_stop_ends_and_takes_its_file_along(machine):
    folder = machine.home / "checkpoints"
    folder.mkdir(parents=True)

    listener = start(machine, 2, checkpoint_path=str(folder))

    assert len(os.listdir(folder)) == 1
    wait_until(lambda: not is_open(listener["port"]) and not os.listdir(folder), "the listener to end")


def test_a_listener_holds_a_jobs_port_only_while_it_is_tried_and_obeys_only_its_key(machine):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = {"address": "127.0.0.1", "port": server.getsockname()[1], "use": "controller"}
    listener = start(machine, 60, ports=[port])
    peer = {"host": "self", "address": "127.0.0.1", "bandwidth": False, "ports": [port]}
    peer |= {"listens_on": "ephemeral", "stages": []}

    def stop(key):
        with Line(socket.create_connection(("127.0.0.1", listener["control_port"])), 30) as line:
            return line.ask(f"{key}\n{json.dumps({'do': 'stop'})}")

    assert not is_open(port["port"])
    with pytest.raises(ConnectionError):
        stop(listener["key"])
    with socket.create_server(("127.0.0.1", port["port"])):
        (taken,) = dial_all([peer | listener], 30)
    good, stranger = dial_all([peer | listener, peer | listener | {"key": "wrong"}], 30)
    assert stop(listener["control_key"]) == "{}"

    assert [fault["kind"] for fault in taken["faults"]] == ["taken"]
    assert (good["faults"], len(stranger["faults"])) == ([], 1)
    assert not is_open(port["port"])


def test_a_host_that_nobody_calls_starts_no_listener():
    assert survey({"training": False, "listen": 30})["listener"] == {}


@pytest.mark.parametrize(("use", "address"), [("controller", None), ("node", "127.0.0.1")])
def test_a_listener_left_on_a_jobs_port_gives_way_to_the_next_probe(machine, use, address):
    with socket.create_server(("127.0.0.1", 0)) as free:
        ports = [{"address": "127.0.0.1", "port": free.getsockname()[1], "use": use}]
    request = {"training": False, "address": address, "ports": ports}
    assert survey({**request, "listen": 30})["listener"]["port"] == ports[0]["port"]

    report = machine.probe(**request)

    assert (report["ready"], report["ports"][0]["state"]) == (True, "free")
