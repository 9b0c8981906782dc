"""The command, the role and the module against real hosts."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from tests.libtorch.archive import real_libtorch

from .smi import install_smi
from .support import (
    BIN,
    REPOSITORY,
    block,
    checked,
    codes,
    command_env,
    compile_nccl,
    errors_by_host,
    give_project,
    mount_sshfs,
    pipeline_file,
    probe_bed,
    smi_row,
    tiny_model,
    told,
    workers_file,
)

pytestmark = pytest.mark.hosts

NAMES = ("h1", "h2", "h3", "h4")
TRACES = "ss -Htln | awk '{print $4}' | sort; pgrep -a 'python|flodl'; find /home /tmp /srv /root | sort"
HOLD_PORT = (
    "import socket, time; held = socket.create_server(('{}', 9100)); print(flush=True); time.sleep(600)"
)


@pytest.fixture
def bed(make_bed, tmp_path):
    libraries = tmp_path / "nccl"
    for code in (21903, 22005):
        compile_nccl(libraries / str(code) / "libnccl.so.2", code)
    with make_bed(
        4, binds={"/opt/torch": real_libtorch(), "/opt/nccl": libraries}, shared=["/srv/shared"]
    ) as bed:
        yield bed


def hold_port(host, wrapper=""):
    host.write("/opt/hold.py", HOLD_PORT.format(host.address))
    host.run(f"systemd-run -q --uid op {wrapper} python3 /opt/hold.py")
    host.run("until ss -Htln | grep -q :9100; do sleep .05; done")


def run_stage(host):
    """As much of one as the probe sees."""
    run = f".flodl/clusters/default/hosts/{host.name}/run"
    host.run(f"""mkdir -p {run}; echo '{{"port": 9100, "child": 7}}' >{run}/node.status""", user="op")
    hold_port(host, f"flock /home/op/{run}/node.lock")


def test_a_sound_cluster_is_green_and_keeps_no_trace_also_while_it_runs(bed, tmp_path):
    bed["h2"].run(
        "sed 's/^.* h2.*/127.0.1.1 h2/' /etc/hosts >/run/hosts && cat /run/hosts >/etc/hosts"
    )  # F15
    run_stage(bed["h3"])
    before = [host.run(TRACES).stdout for host in bed.hosts]
    block(bed["h4"], "ct state new tcp dport != { 22, 1337 } iif eth0 drop")  # all that a controller needs
    block(bed["h2"], "ct state new tcp dport != { 22, 9100 } iif eth0 drop")  # and a node
    controller = {"host": "h4", "ssh": "op@h4"}
    file = pipeline_file(tmp_path, bed, NAMES[:3], checkpoint_path="/srv/shared", controller=controller)

    reports = probe_bed(bed, file, "--bandwidth", "--strict")

    assert errors_by_host(reports) == {}
    for name in NAMES[:3]:
        report = reports[name]
        assert (report["network"]["address"], report["network"]["interface"]) == (bed[name].address, "eth0")
        assert {pair["to"] for pair in report["pairs"]} == set(reports) - {name}
        assert all(pair["rtt_ms"] > 0 and pair["mbps"] > 0 for pair in report["pairs"])
        assert (report["system"]["user"], set(report["disks"])) == ("op", {"/home/op/.flodl", "~/model"})
    assert reports["h3"]["ports"][0]["state"] == "ours"
    assert [host.run(TRACES).stdout for host in bed.hosts] == before


def test_the_port_of_a_service_that_keeps_failing_is_neither_dialled_nor_taken(bed, tmp_path):
    run = ".flodl/clusters/default/hosts/h1/run"
    run_stage(bed["h1"])
    bed["h1"].run(f"""echo '{{"port": 9100, "child": 7, "failures": 1}}' >{run}/node.status""", user="op")
    block(bed["h1"], "tcp dport 9100 reject with tcp reset")  # as when it has ended since the survey

    reports = probe_bed(bed, pipeline_file(tmp_path, bed, NAMES[:2]))

    assert errors_by_host(reports) == {}
    assert [port["state"] for port in reports["h1"]["ports"] if port["port"] == 9100] == ["restarting"]
    assert "port 9100" in told(reports["h1"], "port-unchecked")


def test_a_firewall_is_found_and_the_rule_given_opens_it(bed, tmp_path):
    block(bed["h1"], f"ip saddr {bed['h2'].address} tcp dport 1337 reject with tcp reset")
    block(bed["h4"], "ct state new tcp dport != 22 iif eth0 drop")
    file = pipeline_file(tmp_path, bed, NAMES)

    reports = probe_bed(bed, file, "--junit", tmp_path / "out/junit.xml")

    assert errors_by_host(reports) == {name: ["pair-blocked"] for name in ("h1", "h2", "h4")}
    assert "h2 cannot connect to h1 at h1:1337" in told(reports["h2"], "pair-blocked")
    assert "h1, h2, h3 cannot connect to h4" in told(reports["h4"], "pair-blocked")
    cases = list(ElementTree.parse(tmp_path / "out/junit.xml").iter("testcase"))
    assert len(cases) == len(NAMES) * len(reports["h1"]["checks"])
    failed = {(case.get("classname"), case.get("name")) for case in cases if case.find("failure") is not None}
    assert failed == {("h1", "pairs"), ("h2", "pairs"), ("h4", "pairs")}

    for name in ("h1", "h4"):
        bed[name].run(re.search(r"sudo (nft .*)", told(reports[name], "pair-blocked"))[1])
    assert "to h4 on 9100, in every firewall" in told(reports["h4"], "pair-blocked")
    assert errors_by_host(probe_bed(bed, file)) == {}

    run_stage(bed["h4"])
    block(bed["h3"], "ct state new tcp dport != 22 iif eth0 drop")
    run_stage(bed["h3"])
    reports = probe_bed(bed, file)
    assert errors_by_host(reports) == {"h3": ["pair-blocked"]}
    assert "to h3 on 9100, in every firewall" in told(reports["h3"], "pair-blocked")


def test_a_held_port_and_lost_packets_are_found_among_the_hosts_of_a_limit(bed, tmp_path):
    hold_port(bed["h1"])  # F17
    block(bed["h3"], f"ip saddr {bed['h2'].address} meta length > 1400 drop")
    bed["h4"].cut()

    reports = probe_bed(bed, pipeline_file(tmp_path, bed, NAMES), "--limit", "h1,h2,h3", "--timeout", "4")

    assert errors_by_host(reports) == {
        "h1": ["port-in-use"],
        **dict.fromkeys(("h2", "h3"), ["pair-stalled"] * 2),
    }
    pid = bed["h1"].run("pgrep -f 'python3 /opt/hold.py$'").stdout.split()[0]
    assert re.search(rf"Port 9100 .* python3\S* \(pid {pid},", told(reports["h1"], "port-in-use"))


def test_the_host_that_differs_is_the_one_named(bed, tmp_path):
    text = "{{ 7 * 7 }} $(id) 100% 'it\"s'"
    for host in bed.hosts:
        give_project(host)
        host.write("/srv/da ta é/part", "other" if host.name == "h3" else "bytes")
        host.run("ip link add docker0 type bridge && ip addr add 172.17.0.1/16 dev docker0")  # F14
    named = 'case "$1" in *compute_cap*) echo "0, $GPU, 8.9, 1, 570.1"; exit;; esac'
    bed["h1"].run(f"sed -i {shlex.quote(f'1a {named}')} /usr/local/bin/nvidia-smi")
    bed["h4"].run("umount /srv/shared")
    workers = {
        name: {"data_path": "/srv/da ta é", "env": {"GPU": text, "LD_LIBRARY_PATH": f"/opt/nccl/{code}"}}
        for name, code in zip(NAMES, (21903, 22005, 21903, 21903), strict=True)
    }

    reports = probe_bed(bed, workers_file(tmp_path, bed, workers, checkpoint_path="/srv/shared"))

    assert errors_by_host(reports) == {
        "h2": ["nccl-differs"],  # F16
        "h3": ["data-differs"],
        "h4": ["checkpoint-not-shared"],
    }
    assert "h2 loads NCCL 2.20.5; h1, h3, h4: 2.19.3" in told(reports["h2"], "nccl-differs")
    assert reports["h1"]["gpus"][0]["name"] == text
    assert "7 * 7" not in bed["h1"].run("journalctl --no-pager").stdout

    give_project(bed["h1"])
    on_docker = {name: {"nccl_socket_ifname": "docker0", "docker": "dev"} for name in NAMES[:2]}
    reports = probe_bed(bed, workers_file(tmp_path, bed, on_docker), "--skip-mount")
    assert set(codes(reports["h1"])) == set(codes(reports["h2"])) == {"address-shared"}


def test_mounts_and_devices_are_tried_as_the_services_user(bed, tmp_path):
    for host in bed.hosts:
        give_project(host)
        host.write("/srv/export/part", "bytes")
    bed["h1"].run(f"kill -9 {mount_sshfs(bed['h1'], '/data', 'ro,allow_other')}")  # F18
    mount_sshfs(bed["h2"], "/data")  # F20
    for name in ("h3", "h4"):
        mount_sshfs(bed[name], "/data", "ro,allow_other")
    node = "/sys/class/kfd/kfd/topology/nodes/1"
    bed["h4"].run(  # F12
        f"mount -t tmpfs none /sys/class && mkdir -p {node} && groupadd -f render && usermod -aG video op && "
        f"printf 'simd_count 96\\nvendor_id 4098\\ngfx_target_version 110000\\n' >{node}/properties && "
        "install -m 0660 -g render /dev/null /dev/kfd && rm /usr/local/bin/nvidia-smi"
    )
    workers = {name: {"data_path": "/data", "docker": "dev"} for name in NAMES}

    reports = probe_bed(bed, workers_file(tmp_path, bed, workers, user="op"))

    assert errors_by_host(reports) == {
        "h1": ["mount-stale"],
        "h2": ["data-unreadable"],
        "h4": ["amd-no-access"],
    }
    assert "Transport endpoint is not connected" in told(reports["h1"], "mount-stale")
    assert "allow_other" in told(reports["h2"], "data-unreadable")
    assert reports["h3"]["data_path"]["fs_type"] == "fuse.sshfs"
    assert "usermod -aG render op" in told(reports["h4"], "amd-no-access")


def test_a_host_that_cannot_be_asked_gets_its_own_finding_and_the_others_a_report(bed, tmp_path):
    bed["h2"].hide("/usr/bin/python3*", "/usr/local/bin/python3*")
    bed["h3"].grant_sudo("op", "secret")
    bed["h4"].write("/usr/local/bin/python3", "#!/bin/sh\nexec sleep 600\n", 0o755)
    file = pipeline_file(tmp_path, bed, NAMES, hosts={"h3": {"become": True}})

    reports = probe_bed(bed, file, "--timeout", "2")

    assert errors_by_host(reports) == {"h2": ["no-python"], "h3": ["sudo-failed"], "h4": ["unreachable"]}
    assert reports["h1"]["ready"]


def test_a_host_without_python_is_named_so_also_when_ssh_is_slow_to_end(bed, tmp_path):
    bed["h2"].hide("/usr/bin/python3*", "/usr/local/bin/python3*")
    slow = tmp_path / "slow-ssh"
    slow.write_text('#!/bin/sh\nssh "$@"\nstatus=$?\nexec <&-\nsleep 0.2\nexit $status\n')
    slow.chmod(0o755)

    reports = probe_bed(bed, pipeline_file(tmp_path, bed, NAMES[:2]), ANSIBLE_SSH_EXECUTABLE=str(slow))

    assert errors_by_host(reports) == {"h2": ["no-python"]}


def test_the_role_and_the_module_work_in_a_users_own_play(bed, tmp_path):
    give_project(bed["h1"])
    give_project(bed["h2"])
    install_smi(bed["h2"], smi_row(cap="6.1"))
    options = {"libtorch_path": "/srv/project/libtorch", "docker": "dev", "skip_mount": True}
    keep = {
        "dest": f"{tmp_path}/{{{{ inventory_hostname }}}}.json",
        "content": "{{ [alone, flodl_report] | to_json }}",
    }
    tasks = [
        {"flodl.cluster.probe": options, "register": "alone", "ignore_errors": True},
        {
            "block": [{"import_role": {"name": "flodl.cluster.probe"}}],
            "always": [{"copy": keep, "delegate_to": "localhost"}],
        },
    ]
    variables = {f"flodl_probe_{name}": value for name, value in options.items()}
    play = {"hosts": "all", "gather_facts": False, "vars": variables, "tasks": tasks}
    (tmp_path / "play.yml").write_text(json.dumps([play]))
    env = command_env(
        ANSIBLE_COLLECTIONS_PATH=str(REPOSITORY / "collections"),
        ANSIBLE_SSH_COMMON_ARGS=f"-F {bed.ssh_config}",
    )

    done = bed.run([BIN / "ansible-playbook", "-i", "h1,h2", "play.yml"], env=env, cwd=tmp_path)

    assert done.returncode == 2, done.stdout
    assert re.findall(r"(h\d) .* failed=(\d)", done.stdout) == [("h1", "0"), ("h2", "1")]
    for name, errors in (("h1", []), ("h2", ["libtorch-gpu-not-covered"])):
        alone, fact = json.loads((tmp_path / f"{name}.json").read_text())
        assert codes(checked(alone["report"])) == codes(checked(fact)) == errors
        assert alone["failed"] == bool(errors)
        assert len(fact["pairs"]) == 1


def test_the_role_keeps_to_each_hosts_login_and_is_never_green_with_pairs_unchecked(bed, tmp_path):
    role = {"include_role": {"name": "flodl.cluster.probe"}}
    waived = {f"flodl_probe_{name}": True for name in ("cpu", "skip_mount", "skip_libtorch")}
    play = {"hosts": "all", "gather_facts": False, "vars": waived}
    two = [
        {**role, "when": "inventory_hostname != 'h1'"},
        {"assert": {"that": "inventory_hostname == 'h1' or flodl_report.pairs | length == 1"}},
    ]
    bed["h3"].run("usermod --shell /usr/sbin/nologin root")
    play["remote_user"] = "{{ 'op' if inventory_hostname == 'h3' else 'root' }}"
    plays = [{**play, "tasks": two}, {**play, "strategy": "free", "tasks": [role]}]
    (tmp_path / "play.yml").write_text(json.dumps(plays))
    env = command_env(
        ANSIBLE_COLLECTIONS_PATH=str(REPOSITORY / "collections"),
        ANSIBLE_SSH_COMMON_ARGS=f"-F {bed.ssh_config}",
    )

    done = bed.run([BIN / "ansible-playbook", "-i", "h1,h2,h3", "play.yml"], env=env, cwd=tmp_path)

    assert done.stdout.count("All assertions passed") == 3, done.stdout
    assert len(re.findall(r"(?m)^fatal: .*pairs-unchecked", done.stdout)) >= 2  # the last may be left alone


def test_init_writes_files_that_ansible_playbook_takes_as_they_are(bed, tmp_path):
    give_project(bed["h2"])
    with bed.ssh_config.open("a") as config:
        config.write("Host big\n  HostName h2\n")
    env = command_env(
        ANSIBLE_COLLECTIONS_PATH=str(REPOSITORY / "collections"), FLODL_HOME=str(tmp_path / "control")
    )
    init = [BIN / "fdl-deploy", "init", "--ssh-config", bed.ssh_config, "--model", tiny_model()]

    failed = bed.run([*init, "h1", "h3:2222"], env=env, cwd=tmp_path)
    assert (failed.returncode, list(tmp_path.glob("*.*"))) == (1, [])
    assert "Connection refused" in failed.stderr

    done = bed.run([*init, "op@h1", "big"], env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    merged = json.loads(bed.run([BIN / "fdl-deploy", "validate", "--json"], env=env, cwd=tmp_path).stdout)
    assert [(node["addr"], node["ssh"], node["device"]) for node in merged["pipeline"]["nodes"]] == [
        (f"{bed['h1'].address}:9100", "op@h1", "cpu"),
        (f"{bed['h2'].address}:9100", "big", "cuda"),
    ]
    played = bed.run([BIN / "ansible-playbook", "flodl.cluster.probe"], env=env, cwd=tmp_path)
    assert (played.returncode, played.stdout.count("failed=0")) == (0, 2), played.stdout
