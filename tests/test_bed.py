"""The test hosts do what the other tests rely on, and leave nothing behind."""

import contextlib
import glob
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bed import BedError, cgroups
from tests.bed.process import wait_until

pytestmark = pytest.mark.hosts

REPOSITORY = Path(__file__).parents[1]
UNIT = (
    "[Service]\nExecStart=sleep infinity\nExecStopPost=touch %h/stopped\n[Install]\nWantedBy=default.target\n"
)


@pytest.fixture(scope="module")
def bed(make_bed):
    with make_bed(2, binds={"/opt/project": REPOSITORY}, shared=["/srv/common"]) as bed:
        yield bed


def ssh(bed, target, script, *options):
    return bed.run(["ssh", "-F", bed.ssh_config, *options, target, script])


def test_both_users_log_in_by_name_or_address(bed):
    assert ssh(bed, "h1", "echo $USER@$(hostname)").stdout == "root@h1\n"
    assert ssh(bed, "op@198.18.0.2", "echo $USER@$(hostname)").stdout == "op@h2\n"


def test_nothing_has_a_route_out(bed):
    for routes in (bed["h1"].run("ip route"), bed.run(["ip", "route"])):
        assert [line.split()[0] for line in routes.stdout.splitlines()] == ["198.18.0.0/24"]


def test_the_control_side_keeps_the_callers_folder_environment_and_pid(bed, tmp_path):
    script = 'read line; echo "$line $PWD $WORD"; exit 3'
    result = bed.run(["/bin/sh", "-c", script], cwd=tmp_path, env={"PATH": "/none", "WORD": "b"}, input="a\n")
    assert (result.returncode, result.stdout) == (3, f"a {tmp_path} b\n")

    with subprocess.Popen(bed.command(["sh", "-c", "echo $$"]), stdout=subprocess.PIPE) as process:
        assert int(process.stdout.read()) == process.pid


def test_the_machines_own_files_and_settings_do_not_show(bed):
    paths = f"/etc/pip.conf /etc/xdg/pip /etc/sudoers.d/* {bed.key}"
    assert bed["h1"].run(f"ls -d {paths}", check=False).stdout == ""


def test_binds_are_read_only_and_shared_folders_are_common(bed):
    bed["h1"].run("echo hello >/srv/common/note; echo mine >own", user="op")

    assert bed["h2"].run("cat /srv/common/note; ls", user="op").stdout == "hello\n"
    assert bed["h2"].run("cat /opt/project/LICENSE").stdout == (REPOSITORY / "LICENSE").read_text()
    assert bed["h2"].run("findmnt -no OPTIONS /opt/project").stdout.startswith("ro,")


def test_a_failed_script_raises_with_its_output(bed):
    with pytest.raises(subprocess.CalledProcessError, match="No such file"):
        bed["h1"].run("cat /absent")
    with pytest.raises(subprocess.TimeoutExpired):
        bed["h1"].run("sleep 60", timeout=0.2)


def test_op_has_sudo_only_where_granted_and_with_the_password(bed):
    bed["h1"].grant_sudo("op", "open sesame")

    assert bed["h1"].run("sudo -n true", user="op", check=False).returncode == 1
    assert bed["h1"].run("sudo -kS id -u", user="op", input="open sesame\n").stdout == "0\n"
    assert "not allowed" in bed["h2"].run("sudo -lU op", check=False).stdout


def test_hosts_can_use_sshfs_tmpfs_and_a_firewall(bed):
    bed["h2"].run("mount -t tmpfs -o size=1M small /mnt && echo far >/mnt/file && nft add table inet mine")
    bed["h1"].write("/tmp/key", bed.key.read_text(), 0o600)
    bed["h1"].run("chown op /tmp/key")

    mount = "mkdir far && sshfs -o IdentityFile=/tmp/key,StrictHostKeyChecking=no h2:/mnt far"
    assert bed["h1"].run(f"{mount} && cat far/file && fusermount3 -u far", user="op").stdout == "far\n"
    assert [host.run("nft list tables").stdout for host in bed.hosts] == ["", "table inet mine\n"]


def test_a_cut_is_silent_until_healed(bed):
    bed["h2"].cut()
    during = ssh(bed, "h2", "true", "-oConnectTimeout=1")
    bed["h2"].heal()

    assert "timed out" in during.stderr
    assert ssh(bed, "h2", "true").returncode == 0


def test_a_killed_host_does_not_close_its_connections(bed):
    client = bed.command(["ssh", "-F", bed.ssh_config, "h2", "echo in; sleep 60"])
    with subprocess.Popen(client, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as session:
        session.stdout.readline()
        bed["h2"].kill()
        with pytest.raises(subprocess.TimeoutExpired):
            session.wait(0.3)
        session.terminate()
    with pytest.raises(BedError, match="h2 is off"):
        bed["h2"].run("true")
    bed["h2"].boot()

    assert ssh(bed, "h2", "true").returncode == 0


@pytest.mark.parametrize("clean", [False, True], ids=["power-loss", "reboot"])
def test_enabled_units_and_hidden_programs_outlast_a_restart(bed, clean):
    host = bed["h1"]
    host.hide("/usr/bin/sha*sum", "/no/such/*")
    for scope in ("system", "user"):
        host.write(f"/etc/systemd/{scope}/idle.service", UNIT)
    host.run("systemctl enable --now idle && loginctl enable-linger op && systemctl start user@1000")
    host.run("systemctl --user enable --now idle", user="op")
    boot_id = host.run("cat /proc/sys/kernel/random/boot_id").stdout

    if clean:
        host.reboot()
    else:
        host.kill()
        host.boot()

    def active(user, *options):
        return (
            host.run(f"systemctl {' '.join(options)} is-active idle", user=user, check=False).returncode == 0
        )

    wait_until(lambda: active("root") and active("op", "--user"), "the enabled units")
    assert host.run("cat /proc/sys/kernel/random/boot_id").stdout != boot_id
    assert (host.run("rm /home/op/stopped", check=False).returncode == 0) == clean
    assert [h.run("command -v sha1sum", check=False).returncode for h in bed.hosts] == [1, 0]


def members(folder):
    """The processes of the bed that keeps its files in `folder`."""
    pids = []
    for group, _, _ in os.walk(cgroups.current() / folder.name):
        with contextlib.suppress(OSError):  # a unit has ended meanwhile
            pids += map(int, Path(group, "cgroup.procs").read_text().split())
    return pids


def remains(folder, pids=()):
    def mentions(file):
        try:
            return folder.name.encode() in file.read_bytes()
        except OSError:
            return False

    def running(pid):
        return os.path.exists(f"/proc/{pid}/exe")

    traces = [Path(file) for name in ("mountinfo", "cmdline") for file in glob.glob(f"/proc/[0-9]*/{name}")]
    return [
        *filter(Path.exists, (folder, cgroups.current() / folder.name)),
        *filter(mentions, traces),
        *filter(running, pids),
    ]


def test_a_second_bed_is_separate_and_leaves_nothing(bed, make_bed):
    with make_bed(1) as other:
        master = ["-oControlMaster=yes", "-oControlPersist=600", f"-oControlPath={other.key.parent}/master"]
        identity = ssh(other, "h1", "cat /etc/machine-id", *master).stdout
        assert identity == other["h1"].run("cat /etc/machine-id").stdout
        assert identity != bed["h1"].run("cat /etc/machine-id").stdout
        folder = other.key.parent
        pids = members(folder)
        assert pids

    assert remains(folder, pids) == []


def test_a_failed_start_says_why_and_leaves_nothing(make_bed):
    doomed = make_bed(2, binds={"/etc/passwd/below-a-file": REPOSITORY})

    with pytest.raises(BedError, match=r"(?s)did not boot.*/etc/passwd"), doomed:
        pass

    assert remains(doomed.key.parent) == []


def test_a_bed_goes_when_its_owner_is_killed():
    script = "from tests.bed import Bed\nwith Bed(1) as bed: print(bed.key.parent, flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], cwd=REPOSITORY, stdin=pipe, stdout=pipe) as owner:
        folder = Path(owner.stdout.readline().decode().strip())
        pids = members(folder)
        owner.send_signal(signal.SIGKILL)

    assert pids
    wait_until(lambda: not remains(folder, pids), "the keeper to clear up")
