"""Each check of a card's health, and of what lies between cards, on a sick machine and on a well one."""

import os
import struct
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_modules.module_utils.system.gpus.nvidia import parse_rows
from flodl_modules.module_utils.system.health.kernel_log import Entry, read_journal
from flodl_modules.module_utils.system.health.xid import MEANINGS, fatal_xids

from .smi import A100, GEFORCE, H100, ROW, bus_id, smi_script
from .support import GIB, codes, offered, smi_row, told

pytestmark = pytest.mark.slow
ECC = "ecc.errors.uncorrected.volatile.total"
SLOWDOWNS = "clocks_throttle_reasons.active"
OLDEST = {  # a driver that cannot say whether a card needs a reset
    **{field: value for field, value in A100.items() if not field.startswith(("fabric.", "reset_status."))},
    "driver_version": "525.60.13",
}
LOADED = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.95.05  Release Build"
HIDDEN = ["[N/A]", "N/A", "[Not Supported]", "[Insufficient Permissions]", "[Unknown Error]", "[Not Found]"]
AMD_CARD = "sys/devices/pci0000:80/0000:80:01.1/0000:81:00.0/0000:82:00.0/0000:83:00.0"
OURS = "python\0-I\0/home/op/.flodl/clusters/default/hosts/h/current/app.pyz\0agent\0"


def xid(code, detail="pid='<unknown>', name=<unknown>", card=0):
    return f"NVRM: Xid (PCI:0000:{0x18 + card:02x}:00): {code}, {detail}"


def kernel_log(machine, *lines):
    """The first at 1,000 s after boot."""
    records = (f"4,{at},{(1000 + at) * 10**6},-;{line}\n SUBSYSTEM=pci\n" for at, line in enumerate(lines))
    machine.write("dev/kmsg", "".join(records))


def process(machine, pid, name, *, parent=1, command="python\0", started=2000):
    ticks = started * os.sysconf("SC_CLK_TCK")
    machine.write(f"proc/{pid}/stat", f"{pid} ({name}) S {parent} {'0 ' * 17}{ticks} 0 0\n")
    machine.write(f"proc/{pid}/comm", f"{name[:15]}\n")
    machine.write(f"proc/{pid}/cmdline", command)


def train(machine, **request):
    return machine.probe(training=False, script=True, programs=[], **request)


def verdict(report):
    """The severity of each of the check's findings, by code."""
    findings = (report["findings"][place] for place in report["checks"]["health"])
    return {finding["code"]: finding["severity"] for finding in findings}


@pytest.fixture
def machine(machine):
    kernel_log(machine, LOADED)
    return machine


@pytest.mark.parametrize(
    "card",
    [
        H100,
        A100,
        GEFORCE,  # most fields are [N/A], and its idle link runs at the lowest speed
        H100 | {"ecc.errors.uncorrected.aggregate.total": "7"},
        H100 | {SLOWDOWNS: "0x0000000000000004"},  # at its power cap
        GEFORCE | {SLOWDOWNS: "0x0000000000000021"},
        GEFORCE | {SLOWDOWNS: "0x0000000000000024"},  # idle, as its P8 shows
        H100 | {"mig.mode.current": "Enabled", "links": []},
        H100 | {"compute_mode": "Exclusive_Process"},
        H100 | {"fabric.status": "NVML_SUCCESS"},
        H100 | {"fabric.state": "Not supported", "links": []},
        H100 | {"fabric.state": "[N/A]", "fabric.status": "[N/A]", "links": []},  # passed to a guest
        H100 | {"links": ["26.562 GB/s"] * 12 + ["<inactive>"] * 6},  # bridged
    ],
)
def test_well_cards_have_no_finding(machine, card):
    machine.cards(card, card)

    assert verdict(train(machine)) == {}


@pytest.mark.parametrize(
    ("card", "code", "severity", "remedy"),
    [
        (H100 | {ECC: "2"}, "gpu-ecc-errors", "error", "--gpu-reset -i 1"),
        (H100 | {"remapped_rows.pending": "Yes"}, "gpu-remap-pending", "error", "--gpu-reset -i 1"),
        (H100 | {"remapped_rows.pending": "1"}, "gpu-remap-pending", "error", "--gpu-reset -i 1"),
        (H100 | {"retired_pages.pending": "Yes"}, "gpu-remap-pending", "error", "--gpu-reset -i 1"),
        (H100 | {"remapped_rows.failure": "Yes"}, "gpu-remap-failed", "error", "Replace"),
        (H100 | {"remapped_rows.failure": "1"}, "gpu-remap-failed", "error", "Replace"),
        (H100 | {"gpu_recovery_action": "Drain and Reset"}, "gpu-needs-recovery", "error", "--gpu-reset"),
        (H100 | {"gpu_recovery_action": "Reboot"}, "gpu-needs-recovery", "error", "Reboot"),
        (H100 | {"pstate": "[GPU requires reset]"}, "gpu-needs-recovery", "error", "--gpu-reset"),
        (H100 | {"pstate": "[GPU is lost]"}, "gpu-needs-recovery", "error", "Reboot"),
        (
            H100 | {"fabric.state": "In Progress", "fabric.status": "[N/A]"},
            "gpu-fabric-down",
            "error",
            "reboot",
        ),
        (H100 | {"fabric.status": "Insufficient Resources"}, "gpu-fabric-down", "error", "restart"),
        (H100 | {"compute_mode": "Prohibited"}, "gpu-compute-prohibited", "error", "-c DEFAULT"),
        (H100 | {"pcie.link.width.current": "4"}, "pcie-narrow", "warning", "reseat"),
        (H100 | {SLOWDOWNS: "0x0000000000000048"}, "gpu-throttled", "warning", "cooling"),
        (H100 | {SLOWDOWNS: "0x0000000000000020"}, "gpu-throttled", "warning", "cooling"),
        (H100 | {SLOWDOWNS: "0x0000000000000089"}, "gpu-throttled", "warning", "power"),
        (H100 | {"links": ["26.562 GB/s"] * 17 + ["<inactive>"]}, "nvlink-down", "warning", "--gpu-reset"),
        (H100 | {"links": []}, "nvlink-down", "warning", "--gpu-reset"),
    ],
)
def test_a_sick_card_is_named_with_what_to_do(machine, card, code, severity, remedy):
    machine.cards(H100, card)

    report = train(machine)

    assert (verdict(report), report["ready"]) == ({code: severity}, severity != "error")
    assert told(report, code).startswith("GPU 1 ")
    assert remedy in told(report, code)


def test_an_older_driver_asks_for_a_reset_in_another_field(machine):
    machine.cards(A100 | {"reset_status.reset_required": "Yes"})

    assert verdict(train(machine)) == {"gpu-needs-recovery": "error"}


def test_a_field_that_the_driver_rejects_costs_only_its_check(machine):
    machine.cards(OLDEST | {ECC: "1"})

    report = train(machine)

    assert verdict(report) == {"gpu-ecc-errors": "error", "health-unchecked": "notice"}
    assert "fabric.state, fabric.status, reset_status.reset_required" in told(report, "health-unchecked")


def test_health_that_cannot_be_read_warns_and_one_that_hangs_fails_but_the_card_is_listed(machine):
    first = f'case "$1" in *compute_cap*) echo "{smi_row()}"; exit;; esac\n'
    machine.tool("nvidia-smi", first + "case $1 in --query-gpu*) echo 'Unknown Error'; exit 255;; esac")
    assert verdict(train(machine)) == {"health-unchecked": "warning"}

    machine.tool("nvidia-smi", first + "trap '' TERM INT HUP; sleep 3600")
    report = train(machine, timeout=10)
    assert (verdict(report), offered(report)) == ({"gpu-driver-hung": "error"}, [0])


def test_a_host_without_a_card_runs_no_check_and_a_well_one_costs_few_calls(machine):
    assert "health" not in train(machine)["checks"]

    calls = machine.root / "calls"
    machine.tool("nvidia-smi", f'echo "$1" >> {calls}\n{smi_script(*[H100] * 8)}')
    assert verdict(train(machine)) == {}
    assert len(calls.read_text().splitlines()) == 4


def test_only_a_card_that_the_job_uses_fails_the_host(machine):
    machine.cards(H100 | {ECC: "1"}, H100)

    assert verdict(train(machine)) == {"gpu-ecc-errors": "error"}
    for spared in ({"devices": [1]}, {"env": {"CUDA_VISIBLE_DEVICES": "1"}}, {"cpu": True}):
        assert verdict(train(machine, **spared)) == {"gpu-ecc-errors": "warning"}
    assert verdict(machine.probe_nodes("cpu")) == {"gpu-ecc-errors": "warning"}


def test_a_pipeline_is_not_offered_a_sick_card_and_fails_only_if_it_needs_that(machine):
    machine.cards(H100 | {ECC: "1"}, H100)

    one = machine.probe_nodes("cuda")

    assert (one["ready"], offered(one), verdict(one)) == (True, [1], {"gpu-ecc-errors": "warning"})
    assert codes(machine.probe_nodes("cuda", "cuda")) == ["gpu-ecc-errors"]
    assert codes(machine.probe_nodes("cuda", any_device=True)) == ["gpu-ecc-errors"]


@pytest.mark.parametrize("hidden", HIDDEN)
@pytest.mark.parametrize("field", ROW)
def test_a_hidden_value_never_hides_the_card(field, hidden):
    row = dict(zip(ROW, smi_row().split(", "), strict=True)) | {field: hidden}

    found = parse_rows(", ".join(row.values()))

    assert ([(gpu.index, gpu.unified) for gpu in found.gpus], found.faults) == ([(0, False)], [])
    assert hidden not in found.gpus[0].to_json().values()


@pytest.mark.parametrize("hidden", HIDDEN)
def test_a_hidden_value_is_no_fault(machine, hidden):
    machine.cards({field: value if field in (*ROW, "links") else hidden for field, value in H100.items()})

    assert verdict(train(machine)) == {}


def test_a_card_under_mig_has_the_memory_of_its_first_instance_and_not_the_hosts(machine):
    mig = H100 | dict.fromkeys(("memory.total", "memory.free"), "[Insufficient Permissions]")
    machine.cards(mig | {"instances": ["3g.40gb", "1g.10gb"]})
    report = machine.probe_nodes("cuda", strict=True)
    assert (report["ready"], report["gpus"][0]["unified"]) == (True, False)
    assert 34_000 < report["gpus"][0]["vram_mb"] <= 40_192

    machine.cards(mig)
    report = machine.probe_nodes("cuda")
    assert (offered(report), codes(report, "warning")) == ([0], ["gpu-memory-hidden"])


GSP = xid(119, "pid=1400, name=python, Timeout waiting for RPC from GSP0!")
RECOVERED = xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")


@pytest.mark.parametrize(
    ("card", "lines", "severity"),
    [
        (H100 | {"gpu_recovery_action": "Reset"}, [GSP], "error"),
        (H100, [GSP], "notice"),  # it has been reset since
        (A100, [GSP], "notice"),
        (OLDEST, [GSP], "error"),
        (OLDEST, [xid(79, "GPU has fallen off the bus.")], "error"),
        (OLDEST | {ECC: "1"}, [xid(48)], "error"),
        (OLDEST, [xid(48)], "notice"),  # a reset has cleared its counters
        (OLDEST, [GSP, LOADED], None),
        (OLDEST, [GSP, RECOVERED], None),
        (OLDEST, [xid(119, card=5)], None),
        (OLDEST, [xid(code) for code in (8, 13, 31, 43, 45, 63, 68, 92, 94, 109)], None),
        (OLDEST, [xid(145, "RLW_RXPIPE Nonfatal XC0 i0 Link 00")], None),
        (OLDEST, [xid(149, "NETIR_LINK_EVT Fatal XC0 i0 Link 00")], "error"),
    ],
)
def test_an_xid_counts_only_if_it_is_the_cards_fault_and_still_stands(machine, card, lines, severity):
    machine.cards(card)
    kernel_log(machine, LOADED, *lines)

    assert verdict(train(machine)).get("gpu-xid") == severity


@pytest.mark.parametrize(("started", "severity"), [(500, "error"), (2000, "notice")])
def test_no_reset_can_have_followed_an_xid_under_a_process_that_still_runs(machine, started, severity):
    machine.cards(H100 | {"processes": {70: 600}})
    process(machine, 70, "python", started=started)
    kernel_log(machine, xid(74, "NVLink: fatal error detected on link 3"))

    assert verdict(train(machine)) == {"gpu-xid": severity}


def test_the_journal_stands_in_for_a_closed_log_and_its_lack_is_a_notice(machine):
    machine.cards(H100 | {"gpu_recovery_action": "Reboot"})
    (machine.root / "dev/kmsg").unlink()
    assert verdict(train(machine)) == {"gpu-needs-recovery": "error", "health-unchecked": "notice"}

    machine.tool("journalctl", f"echo '[ 8000.250000] h kernel: {xid(79, 'GPU has fallen off the bus.')}'")
    assert "Xid 79 (it fell off the bus). Reboot" in told(train(machine), "gpu-xid")


def test_a_journal_that_takes_too_long_is_not_a_driver_that_hangs(machine, monkeypatch):
    machine.tool("journalctl", f"echo '[ 1.0] h kernel: {GSP}'; exec /bin/sleep 3600")
    monkeypatch.setenv("PATH", machine.env["PATH"])

    assert read_journal(0.1) is None


def test_a_card_that_the_driver_could_not_start_warns_unless_it_has_started_since(machine):
    machine.cards(H100)
    failed = [f"NVRM: GPU 0000:{bus}:00.0: RmInitAdapter failed! (0x62:0x65:2028)" for bus in (18, 19)]
    kernel_log(machine, failed[1], LOADED, failed[0])
    assert verdict(train(machine)) == {}

    kernel_log(machine, LOADED, *failed)
    report = train(machine)
    assert verdict(report) == {"gpu-needs-recovery": "warning"}
    assert "0000:19:00.0" in told(report, "gpu-needs-recovery")


@pytest.mark.parametrize("status", [0, 15, 255])
def test_a_card_that_has_left_the_bus_asks_for_a_power_cycle(machine, status):
    lost = "Unable to determine the device handle for GPU1: 0000:19:00.0: Unknown Error"
    machine.nvidia(lost, smi_row(), status=status)

    report = train(machine)

    assert codes(report) == ["nvidia-smi-failed"] and "power-cycle" in told(report, "nvidia-smi-failed")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text() | st.builds(xid, st.integers(0, 200), st.text(), st.integers(0, 1))))
def test_any_log_gives_only_known_xids(lines):
    found = fatal_xids([Entry(at, line) for at, line in enumerate(lines)], bus_id(0))

    assert all(one.code in MEANINGS and xid(one.code, "") in lines[int(one.at)] for one in found)


def test_cards_that_do_not_tell_of_their_fabric_need_a_manager_of_the_drivers_version(machine):
    machine.cards(A100, A100)
    machine.write("proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information")
    machine.tool("nv-fabricmanager", "echo 'Fabric Manager version is : 535.104.05'")
    assert verdict(train(machine)) == {"fabric-manager-differs": "error"}

    machine.tool("nv-fabricmanager", "echo 'Fabric Manager version is : 535.161.08'")
    assert verdict(train(machine)) == {"fabric-manager-stopped": "error"}

    process(machine, 60, "nv-fabricmanager")
    assert verdict(train(machine)) == {}


def test_a_fabric_manager_that_is_not_installed_may_run_outside_a_container(machine):
    machine.cards(A100)
    machine.write("proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information")
    machine.write("run/systemd/system/.keep")
    assert "not installed" in told(train(machine), "fabric-manager-stopped")

    machine.write("run/systemd/container", "lxc\n")
    assert verdict(train(machine)) == {}


def test_another_process_on_the_card_is_named_and_our_own_are_not(machine):
    held = H100 | {"memory.free": "11000", "processes": {72: 70000}}
    machine.cards(held)
    process(machine, 70, "python", command=OURS)
    process(machine, 71, "torchrun", parent=70)
    process(machine, 72, "python", parent=71)
    assert verdict(train(machine)) == {}
    assert verdict(train(machine, cluster="another")) == {"gpu-busy": "warning"}

    process(machine, 72, "ollama")
    assert '(72 "ollama") holds 70000 of 81559 MiB' in told(train(machine), "gpu-busy")

    machine.cards(held, H100)
    assert verdict(machine.probe_nodes("cuda")) == {"gpu-busy": "notice"}


def test_in_a_container_a_process_that_cannot_be_seen_is_ours_if_ours_run(machine):
    machine.cards(H100 | {"memory.free": "11000", "processes": {4000123: 70000}})
    assert verdict(train(machine)) == {"gpu-busy": "warning"}

    process(machine, 70, "python", command=OURS)
    assert verdict(train(machine)) == {}


@pytest.mark.parametrize(
    ("name", "found"), [("python", {"gpu-busy": "error"}), ("nvidia-cuda-mps-server", {})]
)
def test_in_exclusive_mode_any_other_process_shuts_the_job_out(machine, name, found):
    machine.cards(H100 | {"compute_mode": "Exclusive_Process", "processes": {72: 30}})
    process(machine, 72, name)

    assert verdict(train(machine)) == found


def port(machine, name, state="4: ACTIVE", link="5: LinkUp", layer="InfiniBand", drops=0):
    files = {"state": state, "phys_state": link, "link_layer": layer, "counters/link_downed": drops}
    for file, text in files.items():
        machine.write(f"sys/class/infiniband/{name}/ports/1/{file}", f"{text}\n")


def limits(machine, soft, hard, process="self"):
    machine.write(f"proc/{process}/limits", f"Max locked memory         {soft:<21}{hard:<21}bytes     \n")


@pytest.fixture
def networked(machine):
    machine.cards(H100)
    port(machine, "mlx5_0")
    limits(machine, "unlimited", "unlimited")
    machine.write("sys/module/nvidia_peermem/version")
    return machine


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        ({}, None),
        ({"state": "1: DOWN", "link": "3: Disabled"}, None),  # no cable
        ({"state": "1: DOWN", "link": "2: Polling", "layer": "Ethernet"}, None),
        ({"state": "1: DOWN", "link": "3: Disabled", "drops": 2}, "cable"),
        ({"state": "1: DOWN", "link": "2: Polling"}, "cable"),
        ({"state": "2: INIT"}, "subnet manager"),
    ],
)
def test_an_infiniband_port_that_is_down_warns_where_there_are_other_hosts(networked, facts, remedy):
    port(networked, "mlx5_1", **facts)

    report = train(networked, peers=["b"])

    assert verdict(report) == ({"infiniband-down": "warning"} if remedy else {})
    assert not remedy or remedy in told(report, "infiniband-down")
    assert verdict(train(networked)) == {}


@pytest.mark.parametrize(("chosen", "warns"), [("=mlx5_0:1", False), ("^mlx5_1", False), ("mlx5", True)])
def test_a_port_that_nccl_is_told_to_leave_out_may_be_down(networked, chosen, warns):
    port(networked, "mlx5_1", state="1: DOWN", link="2: Polling")

    assert ("infiniband-down" in verdict(train(networked, peers=["b"], env={"NCCL_IB_HCA": chosen}))) == warns


def test_peer_memory_comes_from_a_module_or_from_the_open_driver_on_a_new_kernel(networked):
    (networked.root / "sys/module/nvidia_peermem").rename(networked.root / "sys/module/other")
    networked.write("proc/sys/kernel/osrelease", "6.8.0-45-generic\n")
    networked.write(
        "proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.161.08"
    )
    assert verdict(train(networked, peers=["b"])) == {"peer-memory-missing": "warning"}

    networked.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64")
    assert verdict(train(networked, peers=["b"])) == {}


def test_a_low_memlock_limit_fails_training_over_infiniband(networked):
    limits(networked, 8 << 20, 8 << 20)
    assert verdict(train(networked, peers=["b"])) == {"memlock-low": "error"}
    assert verdict(train(networked, peers=["b"], env={"NCCL_IB_DISABLE": "1"})) == {}
    assert verdict(train(networked, peers=["b"], env={"NCCL_NET": "Socket"})) == {}
    assert verdict(networked.probe_nodes("cuda", peers=["b"])) == {"memlock-low": "warning"}


@pytest.mark.parametrize(
    ("root", "manager", "low"), [(True, 8, False), (False, 8, True), (False, 9000, False)]
)
def test_a_services_memlock_limit_is_its_units(networked, monkeypatch, root, manager, low):
    uid = 0 if root else 54321
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    limits(networked, 8 << 20, 8 << 20)
    limits(networked, 8 << 20, manager << 20, process=900)
    group = f"sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service/init.scope"
    networked.write(f"{group}/cgroup.procs", "900\n901\n")

    assert ("memlock-low" in verdict(train(networked, peers=["b"], service=True))) == low


@pytest.mark.parametrize(
    ("bridge", "control", "size", "found"),
    [(2, 0x1D, 4096, True), (2, 0x00, 4096, False), (0, 0x1D, 4096, False), (2, 0x1D, 64, False)],
)
def test_acs_counts_on_a_switch_above_a_card(machine, bridge, control, size, found):
    """The kernel gives a user other than root only the first 64 bytes."""
    machine.cards(H100, H100)
    chain = ["0000:15:01.0", "0000:16:00.0", "0000:17:00.0", "0000:18:00.0"]
    card = machine.write(f"sys/devices/pci0000:15/{'/'.join(chain)}/vendor", "0x10de\n").parent
    (card / "class").write_text("0x030200\n")
    (machine.root / "sys/bus/pci/devices").mkdir(parents=True)
    (machine.root / "sys/bus/pci/devices" / card.name).symlink_to(card)
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x170 << 20 | 1 << 16 | 0x0001)  # error reporting comes first
    struct.pack_into("<IHH", config, 0x170, 1 << 16 | 0x000D, 0x5F, control)
    (card.parents[2 - bridge] / "config").write_bytes(config[:size])

    assert verdict(train(machine)) == ({"pcie-acs-on": "warning"} if found else {})

    machine.cards(GEFORCE, GEFORCE)  # which cannot reach each other's memory
    assert verdict(train(machine)) == {}

    machine.cards(H100, H100)
    machine.write("proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information")
    assert verdict(train(machine)) == {}


@pytest.mark.parametrize(("size", "found"), [(64 << 20, {"shm-small": "warning"}), (16 * GIB, {})])
def test_a_containers_shared_memory_is_too_small_for_training(machine, monkeypatch, size, found):
    machine.cards(H100)
    real, shm = os.statvfs, SimpleNamespace(f_frsize=4096, f_blocks=size // 4096, f_bavail=size // 4096)
    monkeypatch.setattr(os, "statvfs", lambda path: shm if str(path).endswith("dev/shm") else real(path))

    assert verdict(train(machine)) == found
    assert verdict(machine.probe_nodes("cuda")) == {}


@pytest.fixture
def instinct(machine):
    machine.kfd_node(0, 0)
    machine.kfd_node(1, 90010, size=64 * GIB, more="drm_render_minor 128")
    machine.write("sys/class/kfd/kfd/topology/nodes/1/gpu_id", "4521\n")
    files = {
        "ras/umc_err_count": "ue: 0\nce: 12",
        "ras/xgmi_wafl_err_count": "ue: 0\nce: 0",
        "ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : R",
        "hwmon/hwmon3/temp2_input": 41000,
        "hwmon/hwmon3/temp2_crit": 100000,
        **{f"{up}vendor": "0x1002" for up in ("", "../", "../../")},
        **{f"{up}{kind}_link_width": 16 for up in ("", "../", "../../") for kind in ("current", "max")},
    }
    for name, text in files.items():
        machine.write(f"{AMD_CARD}/{name}", f"{text}\n")
    (machine.root / "sys/class/drm/renderD128").mkdir(parents=True)
    (machine.root / "sys/class/drm/renderD128/device").symlink_to(machine.root / AMD_CARD)
    return machine


@pytest.mark.parametrize(
    ("file", "text", "found"),
    [
        ("ras/gfx_err_count", "ue: 0\nce: 3", {}),
        ("ras/umc_err_count", "ue: 2\nce: 12", {"gpu-ecc-errors": "error"}),
        ("ras/xgmi_wafl_err_count", "ue: 1\nce: 0", {"gpu-ecc-errors": "error"}),
        ("ras/gpu_vram_bad_pages", "0x00000002 : 0x00001000 : P", {"gpu-remap-pending": "error"}),
        ("../../current_link_width", "4", {"pcie-narrow": "warning"}),
        ("hwmon/hwmon3/temp2_input", "101000", {"gpu-throttled": "warning"}),
    ],
)
def test_an_amd_card_is_judged_by_sysfs(instinct, file, text, found):
    instinct.write(f"{AMD_CARD}/{file}", f"{text}\n")

    assert verdict(instinct.probe_nodes("rocm")) == found


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        (["GPU reset begin!", "GPU reset(1) succeeded!"], {}),
        (["GPU reset begin!", "GPU reset(1) failed"], {"gpu-needs-recovery": "error"}),
        (["GPU reset(1) failed", "GPU reset(2) succeeded!"], {}),
        (["[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32770)"], {}),
        (["Saved bad pages 130 reaches threshold value 128"], {"gpu-remap-failed": "error"}),
    ],
)
def test_an_amd_card_is_judged_by_its_own_lines_in_the_log(instinct, lines, found):
    own = (f"amdgpu 0000:83:00.0: amdgpu: {line}" for line in lines)
    kernel_log(instinct, *own, "amdgpu 0000:c3:00.0: amdgpu: GPU reset(1) failed")

    assert verdict(instinct.probe_nodes("rocm")) == found


@pytest.mark.parametrize(("command", "found"), [("python\0", {"gpu-busy": "warning"}), (OURS, {})])
def test_another_process_on_an_amd_card_is_named(instinct, command, found):
    instinct.write("sys/class/kfd/kfd/proc/72/vram_4521", f"{40 * GIB}\n")
    process(instinct, 72, "python", command=command)

    assert verdict(instinct.probe_nodes("rocm")) == found
