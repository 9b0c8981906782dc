"""Where ranks listen. The public addresses exist only in network namespaces that these tests make."""

import ctypes
import json
import os
import subprocess

import pytest

from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.agent.route import advertised, require_no_public_address
from flodl_modules.module_utils.base.findings import Refusal
from tests.deploy.project import Project
from tests.probe.support import errors_by_host, probe_bed, told
from tests.runtime.rig import code_of, until

from .rig import Rig

pytestmark = pytest.mark.hosts
CLONE_NEWNET = 0x40000000
PUBLIC = "203.0.114.9"
ADDRESSES = {
    "eth0": [PUBLIC, "10.0.0.9"],  # as clouds give them
    "eth1": ["10.1.0.9", "203.0.115.9"],
    "vpn0": ["100.64.0.9"],
}
LINKED = """
import os, pathlib, time, torch
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
pathlib.Path(os.environ["FLODL_CHECKPOINT_PATH"], os.environ["RANK"] + ".json").write_text("1")
time.sleep(600)
"""


@pytest.fixture
def apart():
    """This thread, and every process that it starts, gets a network with no way out."""
    libc, outside = ctypes.CDLL(None), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(CLONE_NEWNET) == 0
    try:
        commands = ["link set lo up"]
        for name, addresses in ADDRESSES.items():
            commands += [f"link add {name} type veth peer {name[::-1]}", f"link set {name[::-1]} up"]
            commands += [*(f"address add {ip}/24 dev {name}" for ip in addresses), f"link set {name} up"]
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
        yield
    finally:
        assert libc.setns(outside, CLONE_NEWNET) == 0
        os.close(outside)


@pytest.mark.parametrize(
    ("controller", "address", "env"),
    [
        ("203.0.114.1", None, {}),
        ("10.0.0.1", None, {}),  # gloo would take eth0's first address
        ("10.1.0.1", "203.0.115.9", {}),  # the store alone would be public
        ("10.1.0.1", None, {"TP_SOCKET_IFNAME": "eth0"}),
        ("10.1.0.1", None, {"GLOO_SOCKET_IFNAME": "eth1,eth0"}),
        ("10.1.0.1", None, {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "eth"}),
        ("10.1.0.1", None, {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "^lo"}),
    ],
)
def test_any_public_listener_is_refused_unless_the_network_is_trusted(apart, controller, address, env):
    with pytest.raises(Refusal, match=r"203\.0\.11[45]\.9, a public address") as caught:
        advertised(Recipe("a", controller, 1337, address=address), (), env)

    assert code_of(caught) == "public-address"
    assert "eth1 (10.1.0.9), vpn0 (100.64.0.9)" in caught.value.findings[0].fix
    assert advertised(Recipe("a", controller, 1337, address=address, trusted_network=True), (), env)


@pytest.mark.parametrize(
    ("controller", "env", "ip"),
    [
        ("10.1.0.1", {}, "10.1.0.9"),
        ("100.64.0.1", {}, "100.64.0.9"),
        ("203.0.114.1", {"GLOO_SOCKET_IFNAME": "eth1"}, "10.1.0.9"),
        (PUBLIC, {"GLOO_SOCKET_IFNAME": "lo"}, "127.0.0.1"),
    ],
)
def test_a_public_address_that_no_rank_would_take_does_no_harm(apart, controller, env, ip):
    assert advertised(Recipe("a", controller, 1337), (), env).ip == ip


def test_a_host_that_dials_in_is_refused_too_and_the_others_listen_only_in_private(apart, tmp_path):
    window = {"discovery": True, "min_rank_start": 2, "target_ranks": 2}
    with Rig(tmp_path, LINKED, hosts=(), window=window) as rig:
        exposed = rig.host("exposed", env={"GLOO_SOCKET_IFNAME": "eth0"})
        until(lambda: f"{PUBLIC}, a public address" in exposed.log)
        rig.host("a", env={"GLOO_SOCKET_IFNAME": "eth1"})
        rig.host("b", env={"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": "eth1"})
        until(lambda: len(list(rig.checkpoints.glob("*.json"))) == 2, 180)

        places = [row.split()[3] for row in subprocess.getoutput("ss -Hltn").splitlines()]
        places.remove(f"127.0.0.1:{rig.port}")
        assert [place.rpartition(":")[0] for place in places] == ["10.1.0.9"] * 3  # the store, and gloo twice
        assert {member["host"] for member in rig.state()["members"]} == {"a", "b"}


def test_a_launcher_is_refused_for_a_public_address_that_comes_second(apart):
    with pytest.raises(Refusal, match=r"203\.0\.115\.9"):
        require_no_public_address()


def test_on_a_trusted_network_a_host_with_a_public_address_joins(apart, tmp_path):
    with Rig(tmp_path, LINKED, network="trusted") as rig:
        rig.host("a", env={"GLOO_SOCKET_IFNAME": "eth0"})
        rig.state(joined_hosts=1)


def test_the_probe_and_a_deploy_refuse_public_ranks_before_any_change(make_bed, tmp_path):
    with make_bed(2) as bed:
        project = Project(tmp_path, None, bed)

        def write(hosts, **more):
            deploy = {"workload": "torch", "ssh_config": str(bed.ssh_config), "hosts": hosts, **more}
            join = {"bin": "/srv/train.py", "libtorch": "cpu"}
            project.file.write_text(json.dumps({"join": join, "deploy": deploy}))
            return project.file

        for number, host in enumerate(bed.hosts, 1):
            host.run(f"ip address add 203.0.114.{number}/24 dev eth0")
            host.write("/srv/train.py", LINKED)
        hosts = {"h1": {"ssh": "op@h1"}, "h2": {"ssh": "op@h2", "address": "203.0.114.2"}}

        reports = probe_bed(bed, write(hosts))
        assert errors_by_host(reports) == {"h2": ["public-address"]}
        assert "203.0.114.2" in told(reports["h2"], "public-address")
        assert project.refused()[0]["h2"] == ["public-address"]
        assert bed["h2"].run("find /home/op -name releases").stdout == ""

        assert errors_by_host(probe_bed(bed, write(hosts, network="trusted"))) == {}
