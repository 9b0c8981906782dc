import os
import socket
import sys

import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.system.interfaces import interface_matches

from .support import GIB, codes, told


def test_a_cpu_pipeline_needs_no_gpu_libtorch_tools_or_data(machine):
    report = machine.probe_nodes("cpu", env={"PATH": "/nowhere"}, skip_mount=False, docker=None, strict=True)

    assert (report["ready"], report["findings"]) == (True, [])
    assert report["libtorch"] is report["data_path"] is report["nccl"] is None
    assert report["cpu"]["copy_gbps"] is None
    assert not machine.home.exists()


def test_flodls_rules_need_a_gpu_and_libtorch_and_cpu_waives_only_the_gpu(machine):
    assert codes(machine.probe()) == ["gpu-missing", "libtorch-missing"]
    assert codes(machine.probe(cpu=True)) == ["libtorch-missing"]


def test_a_missing_program_comes_with_both_package_commands(machine):
    machine.libtorch()
    (machine.root / "bin/c++").unlink()
    (machine.root / "bin/curl").rename(machine.root / "bin/wget")

    (issue,) = machine.probe(cpu=True)["issues"]

    assert "`sudo apt install g++` or `sudo dnf install gcc-c++`" in issue


def test_the_tightest_cgroup_above_the_process_bounds_ram_and_cores(machine):
    machine.write("proc/self/cgroup", "0::/user.slice/session.scope\n")
    machine.write("sys/fs/cgroup/user.slice/session.scope/memory.max", "max\n")
    limits = {"memory.max": 4 * GIB, "memory.current": 3 * GIB, "cpu.max": "50000 100000"}
    for name, value in {**limits, "memory.stat": f"anon {GIB}\ninactive_file {2 * GIB}"}.items():
        machine.write(f"sys/fs/cgroup/user.slice/{name}", f"{value}\n")

    report = machine.probe_nodes("cpu", measure_copy=True)

    assert report["memory"] == {"total": 4 * GIB, "available": 3 * GIB}
    assert report["cpu"]["cores"] == 1
    assert report["cpu"]["copy_gbps"] > 0


def test_a_first_version_cgroup_bounds_ram_inside_a_container(machine):
    machine.write("proc/self/cgroup", "4:memory:/docker/0a1b\n")
    machine.write("sys/fs/cgroup/memory/memory.limit_in_bytes", f"{2 * GIB}\n")
    machine.write("sys/fs/cgroup/memory/memory.usage_in_bytes", f"{GIB}\n")

    assert machine.probe_nodes("cpu")["memory"] == {"total": 2 * GIB, "available": GIB}


def test_apple_silicon_is_a_unified_gpu_that_flodl_cannot_train_on(machine, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    answers = f"hw.memsize) echo {24 * GIB};; hw.optional.arm64) echo 1;; machdep*) echo Apple M2 Pro;;"
    machine.tool("sysctl", f'case "$2" in {answers} esac')
    pages = "(page size of 16384 bytes)\nPages free:   65536.\nPages active: 9.\nPages inactive:  131072."
    machine.tool("vm_stat", f"echo '{pages}'")

    report = machine.probe_nodes("metal")

    assert report["ready"]
    assert report["memory"] == {"total": 24 * GIB, "available": 3 * GIB}
    assert [(gpu["arch"], gpu["unified"], gpu["free_mb"]) for gpu in report["gpus"]] == [
        ("apple-m2-pro", True, 3072)
    ]
    assert "gpu-missing" in codes(machine.probe())


def test_a_disk_is_measured_at_the_nearest_folder_that_exists(machine):
    wanted = f"{machine.root}/modèles/a b"
    escaped = str(machine.root).replace(" ", r"\040")
    machine.write(
        "proc/self/mountinfo", f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 / {escaped} rw x:1 - nfs4 n:/ rw\n"
    )

    disk = machine.probe_nodes("cpu", disks=[wanted])["disks"][wanted]

    space = os.statvfs(machine.root)
    assert (disk["total"], disk["fs_type"]) == (space.f_blocks * space.f_frsize, "nfs4")


def test_f17_a_held_port_is_named_with_its_holder(machine):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = {"address": "127.0.0.1", "port": server.getsockname()[1], "use": "node"}
        held = machine.probe_nodes("cpu", ports=[port])
        launcher = machine.probe_nodes("cpu", ports=[port | {"use": "launcher"}])

    assert f"Port {port['port']} " in told(held, "port-in-use")
    assert not held["ready"]
    assert "(pid " in held["issues"][0]
    assert (launcher["ready"], codes(launcher, "warning")) == (True, ["port-in-use"])
    assert machine.probe_nodes("cpu", ports=[port])["ready"]


def test_an_address_or_interface_that_the_host_lacks_is_red(machine):
    assert codes(machine.probe_nodes("cpu", address="192.0.2.77")) == ["address-not-here"]
    assert "lo (127.0.0.1)" in told(machine.probe(address="localhost", interface="ib9"), "interface-missing")


@pytest.mark.parametrize(
    ("setting", "matching"),
    [("eth", "eth0 eth01"), ("=eth0", "eth0"), ("^docker,eth", "ib0"), ("^=eth0", "eth01 docker0 ib0")],
)
def test_interfaces_match_as_in_nccl(setting, matching):
    names = ["eth0", "eth01", "docker0", "ib0"]

    assert [name for name in names if interface_matches(setting, name)] == matching.split()


@pytest.mark.parametrize(
    "request_", [{"timeout": 0}, {"timeout": float("nan")}, {"data_path": " "}, {"gpu": 1}]
)
def test_a_bad_request_is_refused(machine, request_):
    with pytest.raises(Refusal) as refusal:
        machine.probe(**request_)

    assert refusal.value.exit_code == 2
