"""What `down`, `status` and their like make of a file with faults."""

import copy

import pytest
import yaml

from flodl_deploy.config import load_cluster, with_inventory
from flodl_modules.module_utils.base.findings import Refusal

PIPELINE = {
    "pipeline": {
        "model": "org/model",
        "max_requests": 2,
        "placement": {"policy": "ram_balanced"},
        "discover": {"ssh_hosts": ["op@c"], "ckpt_dir": "~/m", "port": 9200},
        "nodes": [
            {"addr": "a:9100", "ssh": "op@a", "ckpt_dir": "~/m", "precision": "f32"},
            {"addr": "b:9100", "ssh": {"target": "b", "port": 2222}, "ckpt_dir": "~/m", "device": "cpu"},
        ],
    },
    "deploy": {
        "name": "lab",
        "port": 1400,
        "home": "/srv/flodl",
        "user": "svc",
        "become": True,
        "ssh_config": "config",
        "stall_timeout": 60,
        "token_env": "TOKEN",
        "controller": {"host": "a", "ssh": "op@a"},
        "hosts": {"b": {"user": "other", "address": "b", "env": {"A": "1"}}},
    },
}
TRAINING = {
    "join": {"controller": "head", "source": {"from": "file:///src", "bin": "train.py"}, "args": ["--lr"]},
    "cluster": {
        "controller": {"host": "a", "port": 1400, "path": "/srv", "join": {"join_timeout": 30}},
        "workers": [],
    },
    "deploy": {"workload": "torch", "max_tries": 2, "hosts": {"a": {}, "b": {"join": {"devices": [0]}}}},
}


def reach(cluster):
    hosts = [(host.name, host.address, host.ssh, host.user, host.home, host.become) for host in cluster.hosts]
    return cluster.name, cluster.workload, cluster.controller, cluster.ssh_config, cluster.home, hosts


def damaged(content):
    """The file with one key misspelt, moved up a level, or given a value of the wrong kind."""

    def paths(value, keys):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield (*keys, key)
            yield from paths(value[key], (*keys, key))

    for keys in paths(content, ()):
        for how in ("misspelt", "outdented", "mistyped"):
            blocks = [copy.deepcopy(content)]
            for key in keys[:-1]:
                blocks.append(blocks[-1][key])
            block, key = blocks[-1], keys[-1]
            if how == "mistyped":
                block[key] = [[1]]
            elif how == "misspelt" and isinstance(key, str):
                block[key[:-2] + key[-2:][::-1] + "x" * (key[-2:] == key[-2:][::-1])] = block.pop(key)
            elif isinstance(key, str) and len(blocks) > 1 and isinstance(blocks[-2], dict):
                blocks[-2].setdefault(key, block.pop(key))
            yield f"{how} {'.'.join(map(str, keys))}", blocks[0]


def outcomes(write, content):
    """For each damage that `up` refuses: None if `down` does too, else what it would reach."""
    found = {}
    for label, faulty in damaged(content):
        file = write(yaml.safe_dump(faulty, sort_keys=False))
        try:
            cluster = load_cluster(file, lenient=True)
        except Refusal:
            found[label] = None
        else:
            if cluster.faults:
                found[label] = reach(cluster)
    return found


@pytest.mark.parametrize(
    ("content", "harmless"),
    [
        (PIPELINE, ["pipeline.model", "pipeline.placement", "pipeline.nodes.0.ckpt_dir", "deploy.token_env"]),
        (TRAINING, ["join.source", "join.args", "deploy.max_tries", "deploy.hosts.b.join.devices"]),
    ],
    ids=["pipeline", "training"],
)
def test_a_fault_leads_to_the_same_cluster_and_hosts_or_is_refused(write, content, harmless):
    meant = reach(load_cluster(write(yaml.safe_dump(content, sort_keys=False))))

    found = outcomes(write, content)

    assert [label for label, reached in found.items() if reached not in (None, meant)] == []
    for keys in harmless:
        assert found[f"misspelt {keys}"] == found[f"mistyped {keys}"] == meant


@pytest.mark.parametrize(
    "line",
    ["cluster_name: lab", "nmae: lab", "username: op", "name: a b", "stall_timeout: {name: lab}", "port: [1"],
)
def test_a_key_that_may_name_the_cluster_is_not_guessed_at(write, line):
    with pytest.raises(Refusal):
        load_cluster(write(f"deploy:\n  hosts: {{a: {{}}}}\n  {line}\n"), lenient=True)


def test_a_key_given_twice_is_harmless_unless_it_decides(write):
    text = "deploy:\n  name: a\n  cache_gb: 1\n  {}\n"
    assert [one.code for one in load_cluster(write(text.format("cache_gb: 2")), lenient=True).faults] == [
        "duplicate-key"
    ]
    with pytest.raises(Refusal, match="duplicate-key"):
        load_cluster(write(text.format("name: b")), lenient=True)


def test_inventory_variables_follow_the_same_rule(write):
    cluster = load_cluster(write(yaml.safe_dump(PIPELINE)))
    read = with_inventory(cluster, {"a": {"flodl_device": "abacus"}}, lenient=True)
    assert reach(read) == reach(cluster) and "abacus" in read.notices[-1].cause
    with pytest.raises(Refusal, match="flodl_become"):
        with_inventory(cluster, {"a": {"flodl_become": "perhaps"}}, lenient=True)
