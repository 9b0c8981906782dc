"""What the deep probe makes of speeds, on simulated hosts with seeded noise."""

import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.config import Cluster
from flodl_deploy.probe.deep import DeepProbe, rounds_of
from flodl_deploy.probe.needs import require_torch
from flodl_modules.module_utils.base import processes
from flodl_modules.module_utils.base.files import locked, write_json
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.layout import APP, Layout
from flodl_modules.module_utils.probe.deep import begin
from flodl_modules.module_utils.probe.deep_worker import Worker
from flodl_modules.module_utils.probe.report import blank_report, conclude

from .support import checked, told

CPU = {"type": "cpu", "name": "EPYC", "units": 8, "torch": "2.13.0+cpu"}
H100 = {"type": "cuda", "name": "H100", "units": 132, "torch": "2.13.0+cu130"}
L4 = {**H100, "name": "L4", "units": 58}


def simulate(devices, speeds=None, *, noise=0.0, seed=0, odd=lambda host, order: None):
    """`speeds` has each device's or link's share of the usual. `odd` may give a host's reply."""
    chance, sent = random.Random(seed), []

    def speed(*what):
        return (speeds or {}).get(what, 1.0) * max(1 - noise * chance.random() for _ in range(3))

    def answers(host, order, orders):
        if order["do"] == "describe":
            return devices[host]
        if order["do"] == "measure":
            numbers = range(len(devices[host]))
            return [{"tflops": speed(host, one), "memory_gbps": speed(), "wrong": []} for one in numbers]
        group = [name for name, theirs in orders.items() if theirs["name"] == order["name"]]
        return [{"gbps": speed(*group), "wrong": []}] * order["ranks"]

    def ask(orders):
        sent.extend(orders.items())
        return {h: odd(h, order) or {"answers": answers(h, order, orders)} for h, order in orders.items()}

    probe = DeepProbe(ask, {host: [host, 1] for host in devices}, timeout=1)
    probe.check_devices()
    probe.check_links()
    probe.sent = sent
    for host, deep in probe.results.items():
        checked({**blank_report(host), "deep": deep})
    return probe


def codes(probe):
    return {host: [one.code for one in found] for host, found in probe.findings.items() if found}


def cluster(count, *devices):
    return {f"h{number}": list(devices) for number in range(1, count + 1)}


@given(st.integers(0, 20))
def test_every_pair_meets_once_and_no_host_is_in_two_at_a_time(count):
    hosts = [f"h{number:02}" for number in range(count)]
    rounds = list(rounds_of(hosts))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(hosts, 2))
    assert all(len({*itertools.chain(*pairs)}) == 2 * len(pairs) for pairs in rounds) and len(rounds) <= count


def test_heavy_noise_names_nothing_and_hides_nothing():
    for seed in range(20):
        assert codes(simulate(cluster(6, CPU), noise=0.7, seed=seed)) == {}
        slow = simulate(cluster(6, CPU), {("h2", 0): 0.2, ("h4", "h6"): 0.2}, noise=0.7, seed=seed)
        assert codes(slow) == {"h2": ["slow-host"], "h4": ["slow-link"], "h6": ["slow-link"]}


@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_one_gpu_a_little_slower_than_its_like_is_named(hosts):
    probe = simulate(cluster(hosts, H100, H100), {("h1", 1): 0.92}, noise=0.01)
    assert codes(probe) == {"h1": ["slow-host"]} and "GPU 1 of the job on h1" in probe.findings["h1"][0].cause


def test_unlike_hosts_are_not_compared():
    devices = {"h1": [H100], "h2": [H100], "h3": [L4], "h4": [CPU], "h5": [{**CPU, "units": 2}]}
    speeds = {("h3", 0): 0.1, ("h5", 0): 0.2, ("h1", "h3"): 0.3, ("h2", "h3"): 0.3}
    assert codes(simulate(devices, speeds)) == {}


def test_a_host_is_named_in_place_of_links_that_it_slows():
    links = {("h1", "h2"): 0.3, ("h2", "h3"): 0.3}
    assert codes(simulate(cluster(3, CPU), links)) == {"h2": ["slow-link"]}
    assert codes(simulate(cluster(3, CPU), {**links, ("h2", 0): 0.3})) == {"h2": ["slow-host"]}


def test_gpus_of_one_vendor_all_join_through_nccl_and_any_other_group_uses_gloo():
    amd = {**H100, "torch": "2.13.0+rocm7.2"}
    probe = simulate({"h1": [H100, H100], "h2": [H100] * 4, "h3": [amd]})
    orders = [order for host, order in probe.sent if host == "h2" and order["do"] == "reduce"]
    parts = {(one["backend"], one["first"], one["ranks"], one["size"]) for one in orders}
    assert parts == {("nccl", 0, 4, 4), ("nccl", 2, 4, 6), ("gloo", 0, 1, 2), ("gloo", 1, 1, 3)}


def test_a_failed_link_is_an_error_on_both_ends_and_no_group_needs_it_again():
    def odd(host, order):
        return {"error": "timed out"} if host == "h2" and order.get("store") == ["h1", 1] else None

    probe = simulate(cluster(3, CPU), odd=odd)
    assert codes(probe) == {"h1": ["all-reduce-failed"], "h2": ["all-reduce-failed"]}
    assert all(order.get("size", 2) == 2 for _, order in probe.sent)


def test_a_host_that_gets_a_job_is_given_no_more_work_and_its_peer_is_not_blamed():
    def odd(host, order):
        if order["do"] == "reduce" and order["store"] == ["h1", 1]:
            fault = {"fault": Finding("deep-skipped", "A job.", "").to_json()}
            return fault if host == "h1" else {"error": "connection closed"}

    probe = simulate(cluster(3, CPU), odd=odd)
    assert codes(probe) == {"h1": ["deep-skipped"]}
    assert [order["do"] for host, order in probe.sent if host == "h1"] == ["describe", "measure", "reduce"]


def test_a_host_that_is_skipped_for_its_job_is_not_ready(tmp_path):
    layout = Layout(tmp_path)
    with locked(layout.service_file("node-9100", "lock"), 0):
        write_json(layout.service_file("node-9100", "status"), {"pid": os.getpid()})
        found = map(Finding.from_json, begin(layout, [], patience=1, lifetime=1)["findings"])

    report = conclude(blank_report("h"), {"deep": found}, strict=False)
    assert not report["ready"] and "a pipeline's stage" in told(report, "deep-skipped")


def test_another_clusters_job_is_named_by_its_folder(tmp_path, monkeypatch):
    other = tmp_path / "other"
    command = [sys.executable, "-c", "print(flush=True); input()", APP, "agent", str(other), "node-9100"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        monkeypatch.setattr(processes, "all_processes", lambda: [Path(f"/proc/{agent.pid}")])
        (finding,) = begin(Layout(tmp_path), [], patience=1, lifetime=1)["findings"]
        agent.communicate(b"\n")

    assert f"a pipeline's stage (from {other})" in Finding.from_json(finding).cause


def test_one_wrong_element_of_a_product_is_found_and_is_an_error(monkeypatch):
    worker = Worker("cpu")
    good, matmul = worker.measure(), worker.torch.matmul
    monkeypatch.setattr(worker.torch, "matmul", lambda *factors, out: matmul(*factors, out=out)[7, 9].add_(1))
    bad = worker.measure()
    assert (good["wrong"], bad["wrong"]) == ([], ["matrix product"])
    probe = simulate(cluster(1, CPU), odd=lambda _, order: order["do"] == "measure" and {"answers": [bad]})
    assert [(one.code, one.severity) for one in probe.findings["h1"]] == [("wrong-result", "error")]


def test_it_is_refused_where_no_torch_is_deployed(tmp_path):
    with pytest.raises(Refusal, match="--deep runs in the torch"):
        require_torch(Cluster(tmp_path, workload=None))
    require_torch(Cluster(tmp_path, workload="flodl"))
