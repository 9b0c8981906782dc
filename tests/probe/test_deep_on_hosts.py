"""The deep probe's real workers on three hosts.

Each fault is ten times or more, and no test asks that a healthy host is not named: `test_deep.py` does that
with seeded noise, and `benchmarks/deep.py` on real hosts.
"""

import pytest

from tests.bed.process import wait_until

from .deep_rig import BINDS, JOB_FLAG, Workers, named, slowed, throttled

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def workers(make_bed):
    with make_bed(3, binds=BINDS) as bed, Workers(bed) as workers:
        workers.probe().check_devices()  # so that no throttled host has to import torch
        yield workers


def test_a_throttled_host_is_named(workers):
    probe = workers.probe()
    with throttled(workers.bed["h2"]):
        probe.check_devices()
    assert "h2" in named(probe, "slow-host")
    assert {one.code for found in probe.findings.values() for one in found} == {"slow-host"}


def test_a_slowed_link_is_named_and_every_sum_is_exact(workers):
    probe = workers.probe()
    with slowed(workers.bed["h1"], workers.bed["h3"]):
        probe.check_links()
    assert {"h1", "h3"} & set(named(probe, "slow-link"))
    assert {one.code for found in probe.findings.values() for one in found} == {"slow-link"}
    speeds = {tuple(one["hosts"]): one["gbps"] for one in probe.results["h1"]["all_reduces"]}
    assert speeds.keys() == {("h1", "h2"), ("h1", "h3"), ("h1", "h2", "h3")} and speeds["h1", "h3"] < 0.006


def test_orders_need_the_key_and_only_the_store_listens_beyond_loopback(workers):
    assert workers.tell("h1", {"do": "describe"}, key="0" * 32) == ""
    started = workers.started["h1"]
    listening = workers.bed["h1"].run("ss -Hltn 'sport != :22' | awk '{print $4}'").stdout.split()
    assert set(listening) == {
        f"127.0.0.1:{started['listener']['control_port']}",
        "{}:{}".format(*started["store"]),
    }


def test_a_job_that_begins_ends_the_workers_unasked(workers):
    host, find = workers.bed["h3"], "pgrep -f 'def [t]ry_devices'"
    host.run(find)
    host.run(f"touch {JOB_FLAG}")
    wait_until(lambda: host.run(find, check=False).returncode, "the worker to end")
    probe = workers.probe()
    assert named(probe, "deep-skipped") == ["h3"] and probe.results.keys() == {"h1", "h2"}
    assert host.run(find, check=False).returncode
