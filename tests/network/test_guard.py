"""A launcher's ports under the private network. The public addresses exist only between these test hosts."""

import ipaddress
import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_modules.module_utils.base.address import is_public
from flodl_modules.module_utils.network.guard import guard_rules
from flodl_modules.module_utils.network.settings import NetworkSettings
from tests.bed.process import wait_until
from tests.deploy.project import REPO

from .test_on_hosts import SUBNET, TOKEN, enrol, reached

PUBLIC = "203.0.114."
LAUNCHER = """
import pathlib, socket, sys, time
sys.path.insert(0, "/mnt/code")
from flodl_modules.module_utils.agent import route
route.GUARD_WAIT = float(sys.argv[2])
route.require_no_public_address("default")
listener = socket.create_server(("", 29500))
socket.create_connection((sys.argv[1], 22), 60).recv(1)
pathlib.Path("/tmp/listens").touch()
time.sleep(600)
"""


@pytest.mark.hosts
@pytest.mark.long
def test_a_launcher_starts_beside_a_public_address_where_nobody_can_call_it(make_bed):
    with make_bed(2, binds={"/mnt/code/flodl_modules": REPO / "flodl_modules"}) as bed:
        ours, other = bed.hosts
        for number, host in enumerate(bed.hosts, 1):
            host.run(f"ip address add {PUBLIC}{number}/24 dev eth0")
        settings = NetworkSettings("default", "h1", SUBNET, 21820, 1360, True, ["h1"])
        assert enrol(ours, settings.to_json(), TOKEN) == ""
        ours.write("/tmp/launcher.py", LAUNCHER)
        command = f"python3 -B /tmp/launcher.py {PUBLIC}2"
        assert "public-address" in ours.run(f"{command} 0", check=False).stderr  # outside the agent's unit

        for _ in range(2):  # a restart gives it another cgroup
            ours.run(f"rm -f /tmp/listens; systemd-run --collect --unit flodl-default-h1-join {command} 120")
            wait_until(lambda: not ours.run("test -e /tmp/listens", check=False).returncode, "the launcher")
            assert reached(other, f"{PUBLIC}1:29500") == []
            for place in (f"{PUBLIC}1:22", f"{ours.address}:29500"):
                wait_until(lambda: reached(other, place), place)  # noqa: B023
            other.run(f"ip route add {ours.address} dev eth0 src {PUBLIC}2")  # as if a cloud forwarded it
            wait_until(lambda: reached(other, f"{ours.address}:22"), "SSH")
            assert reached(other, f"{ours.address}:29500") == []
            other.run(f"ip route delete {ours.address}")
            ours.run("systemctl stop flodl-default-h1-join")


FLAKY_NFT = """#!/bin/sh
[ "$1" != -f ] || [ ! -e /tmp/fail ] || { echo "Error: no memory" >&2; exit 1; }
exec /usr/sbin/nft "$@"
"""
JOB = """
import socket, time
listener = socket.create_server(("::", 29500), family=socket.AF_INET6)
time.sleep(3600)
"""
CALL = "import socket, sys; socket.create_connection((sys.argv[2], sys.argv[3]), 1, (sys.argv[1], 0))"
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


@pytest.mark.hosts
@pytest.mark.skipif(KERNEL < (6, 12), reason="nftables finds a container's cgroups from Linux 6.12 on")
def test_the_guard_comes_on_after_nft_has_failed_and_holds_for_ipv6(make_bed):
    with make_bed(2, binds={"/mnt/code/flodl_modules": REPO / "flodl_modules"}) as bed:
        ours, other = bed.hosts

        def answers(source, target, port=29500):
            return not other.run(
                f"python3 -IS - {source} {target} {port}", input=CALL, check=False
            ).returncode

        def status():
            return json.loads(ours.run(f"cat {settings.names.status}").stdout)

        for number, host in enumerate(bed.hosts, 1):
            host.run("sysctl -w net.ipv6.conf.eth0.disable_ipv6=0")
            host.run(f"for net in 3fff fd00; do ip address add $net::{number}/64 dev eth0 nodad; done")
        settings = NetworkSettings("default", "h1", SUBNET, 21820, 1360, True, ["h1"])
        ours.write("/usr/local/sbin/nft", FLAKY_NFT, 0o755)
        assert enrol(ours, settings.to_json(), TOKEN, wait=200) == ""
        ours.write("/tmp/job.py", JOB)
        ours.run("touch /tmp/fail; systemd-run --unit flodl-default-h1-join python3 -IS /tmp/job.py")

        assert "no memory" in wait_until(lambda: status()["guard_fault"], "nft's failure")
        assert status()["guarded"] == []
        wait_until(lambda: answers("3fff::2", "3fff::1"), "the job")
        ours.run("rm /tmp/fail")
        wait_until(lambda: status()["guarded"] and not status()["guard_fault"], "the guard")

        wait_until(lambda: answers("fd00::2", "fd00::1"), "a private caller's answer")
        wait_until(lambda: answers("3fff::2", "3fff::1", 22), "SSH")
        assert not answers("fd00::2", "3fff::1") and not answers("3fff::2", "fd00::1")


@given(st.ip_addresses())
def test_the_rules_and_the_agent_agree_on_what_is_public(address):
    address = getattr(address, "ipv4_mapped", None) or address
    kind = {4: " ip ", 6: " ip6 "}[address.version]
    lists = [re.search(r"{ (.*) }", rule)[1].split(", ") for rule in guard_rules("a/b") if kind in rule]
    spared = [any(address in ipaddress.ip_network(one) for one in networks) for networks in lists]
    assert spared == [not is_public(str(address))] * 2
