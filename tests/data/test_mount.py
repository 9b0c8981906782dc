"""The functions that the agent and the module call, on a real host with a real sshfs export."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bed.process import wait_until

from .lab import DATA, SOURCE, call, command, reads, sshfs_pids

pytestmark = pytest.mark.hosts
KEY = "/etc/lab key"
OPTIONS = ["UserKnownHostsFile /etc/lab_hosts", "PubkeyAcceptedAlgorithms=ssh-ed25519,rsa-sha2-512"]
SSH = f"ssh_options(None, 'data', {KEY!r}, {OPTIONS!r})"


@pytest.fixture(scope="module")
def host(bed):
    bed["h1"].write(KEY, bed.key.read_text(), 0o600)
    bed["h1"].write("/etc/lab_hosts", bed.known_hosts.read_text())
    bed["h1"].run(f"chown op {shlex.quote(KEY)}")
    return bed["h1"]


@pytest.fixture
def point(host, request):
    place = f"/home/op/{request.node.originalname[5:45]}"
    yield place
    call(host, "remove_kept(site('op'), check=False)", user="root")
    host.run(f"umount -lc {place}; rm -rf --one-file-system {place}")


def ensure(point, source=SOURCE, check=False, timeout=10):
    return f"ensure_data({point!r}, {source!r}, {SSH}, timeout={timeout}, check={check})"


def keep(point, source=SOURCE, check=False, site="site('op')"):
    return f"ensure_kept({site}, {point!r}, {source!r}, {KEY!r}, {OPTIONS!r}, check={check}).steps"


def mount_by_hand(host, point, flags, path=DATA, user="op"):
    options = f"IdentityFile={KEY!r},UserKnownHostsFile=/etc/lab_hosts,{flags}"
    host.run(f"mkdir -p {point}", user="op")
    arguments = ["sshfs", f"store@h4:{path}", point, "-o", options]
    host.run(f"{shlex.join(arguments)} >/dev/null 2>&1", user=user)


def kill_sshfs(host, point):
    host.run(f"kill -9 {' '.join(sshfs_pids(host, point))}")


def test_a_path_alone_is_verified_and_no_path_hands_nothing_on(host):
    paths = ["None", "'/usr'", "'~'"]
    handed = call(host, f"[ensure_data(path, None, check=False) for path in ({', '.join(paths)})]")
    missing, closed = (call(host, ensure(path, None)) for path in ("/nowhere", "/root"))

    assert handed == {"result": [None, "/usr", "/home/op"]}
    assert (missing["codes"], missing["exit"]) == (["data-missing"], 2)
    assert (closed["codes"], closed["exit"]) == (["data-unreadable"], 2)


def test_callers_at_once_mount_once_and_read_only(host, point):
    assert call(host, ensure(point, check=True)) == {"result": point}
    assert host.run(f"test -e {point}", check=False).returncode == 1

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: call(host, ensure(point)), range(3)))

    assert answers == [{"result": point}] * 3
    assert reads(host, point) and len(sshfs_pids(host, point)) == 1
    assert "Read-only file system" in host.run(f"touch {point}/new", user="op", check=False).stderr


def test_f18_a_stale_mount_is_replaced_by_a_read_only_one(host, point):
    mount_by_hand(host, point, "rw")
    kill_sshfs(host, point)
    assert "not connected" in host.run(f"stat -f {point}", user="op", check=False).stderr
    assert call(host, ensure(point, None))["codes"] == ["mount-stale"]

    assert call(host, ensure(point)) == {"result": point}
    assert reads(host, point)
    assert host.run(f"findmnt -no VFS-OPTIONS {point}").stdout.startswith("ro,")


def test_f19_a_silent_server_is_named_on_time_and_its_mount_is_kept(bed, host, point):
    call(host, ensure(point))
    before = sshfs_pids(host, point)
    bed["h4"].cut()
    try:
        answer = call(host, ensure(point, timeout=1).replace(SSH, f"['ConnectTimeout=1', *{SSH}]"))
    finally:
        bed["h4"].heal()

    assert (answer["codes"], answer["exit"]) == (["mount-hung", "far-unreachable"], 1)
    assert point in answer["text"]
    assert call(host, ensure(point)) == {"result": point}
    assert sshfs_pids(host, point) == before


def test_a_wedged_sshfs_is_replaced_when_its_server_answers(host, point):
    call(host, ensure(point))
    (wedged,) = sshfs_pids(host, point)
    host.run(f"kill -STOP {wedged}")

    assert call(host, ensure(point, timeout=3)) == {"result": point}
    assert reads(host, point) and wedged not in sshfs_pids(host, point)


def test_f20_a_mount_of_roots_is_judged_as_the_services_user(host, point):
    mount_by_hand(host, point, "ro", user="root")
    closed = call(host, keep(point), user="root")
    assert closed["codes"] == ["data-unreadable"] and "allow_other" in closed["text"]

    kill_sshfs(host, point)
    assert call(host, keep(point), user="root")["result"][0] == f"clear the stale mount at {point}"
    assert reads(host, point)


def test_an_admins_mount_is_used_and_only_root_may_clear_it(host, point):
    mount_by_hand(host, point, "ro,allow_other", user="root")
    assert call(host, ensure(point)) == {"result": point}

    kill_sshfs(host, point)
    stale = call(host, ensure(point))
    assert stale["codes"] == ["needs-root"] and f"sudo umount -l {point}" in stale["text"]


@pytest.mark.parametrize(
    ("code", "arrange"),
    [
        ("data-other-mount", lambda host, point: host.run(f"mkdir {point} && mount -t tmpfs x {point}")),
        ("data-other-mount", lambda host, point: mount_by_hand(host, point, "ro", "/srv/other")),
        ("data-writable", lambda host, point: mount_by_hand(host, point, "rw")),
        ("data-not-empty", lambda host, point: host.run(f"mkdir {point} && touch {point}/.mine", user="op")),
    ],
)
def test_what_is_there_is_reported_and_never_covered(host, point, code, arrange):
    arrange(host, point)
    state = f"findmnt {point}; ls -A {point} /etc/systemd/system"
    before = host.run(state, user="op").stdout

    answer = call(host, keep(point), user="root")

    assert (answer["codes"], answer["exit"]) == ([code], 2)
    assert host.run(state, user="op").stdout == before


@pytest.mark.parametrize(
    ("source", "code", "status"),
    [
        ("sshfs://store@h4:/srv/absent", "far-access-denied", 1),
        ("sshfs://store@h4/srv/closed", "far-access-denied", 1),
        ("sshfs://stranger@h4/srv", "far-login-refused", 1),
        ("sshfs://store@h4:2:/srv", "far-unreachable", 1),
        ("sshfs://store@localhost/srv", "far-key-unknown", 1),
        ("nfs://h4/srv", "bad-value", 2),
    ],
)
def test_a_source_that_cannot_be_mounted_is_named(host, point, source, code, status):
    answer = call(host, ensure(point, source))

    assert (answer["codes"], answer["exit"]) == ([code], status)


def test_what_needs_root_is_printed_for_an_admin(host):
    answer = call(host, ensure("/srv/a b"))
    assert (answer["codes"], answer["exit"]) == (["needs-root"], 2)

    host.run(answer["text"].rpartition("sudo ")[2])
    assert call(host, ensure("/srv/a b")) == {"result": "/srv/a b"}
    host.run("umount '/srv/a b'")


def test_a_missing_sshfs_is_named_with_its_command(host, point):
    without = "__import__('os').environ.update(PATH='/nowhere') or " + ensure(point)
    answer = call(host, without)

    assert (answer["codes"], answer["exit"]) == (["program-missing"], 2)
    assert "sudo apt install sshfs" in answer["text"]


@pytest.mark.parametrize("user", ["op", "root"], ids=["kept by its unit", "with no unit"])
def test_stopping_the_agent_leaves_the_mount_to_its_reader(host, point, user):
    if user == "op":
        call(host, keep(point), user="root")
        kill_sshfs(host, point)  # so that the agent and the unit both find it stale
    agent = command(ensure(point), then="import time; time.sleep(60)")
    host.write("/tmp/agent", f"exec {agent} >/tmp/{user}.out")
    host.run(f"systemd-run --quiet --collect --unit=agent --uid={user} sh /tmp/agent")
    wait_until(lambda: host.run(f"cat /tmp/{user}.out", check=False).stdout, "the agent's answer")
    assert json.loads(host.run(f"cat /tmp/{user}.out").stdout) == {"result": point}

    reader = f"exec 3<{point}/file; systemctl stop agent; cat <&3"
    if user == "op":
        host.write("/etc/sudoers.d/stop", "op ALL=NOPASSWD: /usr/bin/systemctl stop agent\n", 0o440)
        reader = reader.replace("systemctl", "sudo systemctl")
    assert host.run(reader, user=user).stdout == "sample\n"
    assert host.run("systemctl is-active agent", check=False).stdout == "inactive\n"
    assert len(sshfs_pids(host, point)) == 1


def test_a_unit_leaves_a_working_mount_alone_and_takes_over_when_it_dies(host, point):
    call(host, ensure(point))
    first = sshfs_pids(host, point)

    assert len(call(host, keep(point), user="root")["result"]) == 2
    assert sshfs_pids(host, point) == first

    kill_sshfs(host, point)
    wait_until(lambda: reads(host, point), "the unit's own mount")


def test_a_new_source_replaces_our_mount_only_once_it_answers(host, point):
    call(host, keep(point), user="root")

    assert call(host, keep(point, "sshfs://store@h4/typo"), user="root")["codes"] == ["far-access-denied"]
    assert call(host, keep(point, "sshfs://store@h4/srv/other", check=True), user="root")["result"]
    assert reads(host, point)

    call(host, keep(point, "sshfs://store@h4/srv/other"), user="root")
    assert host.run(f"cat {point}/file", user="op").stdout == "other\n"

    call(host, "remove_kept(site('op'), check=False)", user="root")
    left = host.run(f"findmnt {point}; systemctl list-unit-files --no-legend '*-host-data-*'", check=False)
    assert left.stdout == "" and not sshfs_pids(host, point)


def test_our_mount_does_not_pass_for_the_same_folder_at_another_port(host, point):
    call(host, ensure(point))

    assert call(host, ensure(point, f"sshfs://store@h4:22{DATA}")) == {"result": point}
    assert call(host, ensure(point, f"sshfs://store@h4:2222{DATA}"))["codes"] == ["data-other-mount"]


def test_a_user_who_may_not_linger_gets_the_mount_and_the_admins_command(host, point):
    rule = "polkit.addRule(function(action) { if (/linger/.test(action.id)) return polkit.Result.NO; });\n"
    host.write("/etc/polkit-1/rules.d/10-no-linger.rules", rule)
    host.run("systemctl try-restart polkit")

    fixes = call(host, f"[finding.fix for finding in {keep(point).removesuffix('.steps')}.findings]")

    assert "sudo loginctl enable-linger op" in fixes["result"][0]
    assert reads(host, point)
    assert call(host, keep(point)) == {"result": []}


def down(site="site('op')", purge=False):
    return f"tear_down({site}, purge={purge}, check=False)['steps']"


def test_down_leaves_the_users_own_mount_of_the_same_source(host, point):
    mount_by_hand(host, point, "ro")
    before = sshfs_pids(host, point)
    call(host, keep(point), user="root")

    assert call(host, down(purge=True), user="root")["result"]

    assert reads(host, point) and sshfs_pids(host, point) == before
    assert host.run("ls /etc/systemd/system | grep flodl-default", check=False).stdout == ""


def test_a_mount_point_that_two_clusters_share_goes_back_to_root_with_the_last(host):
    point, sites = "/srv/lent", ["site('op', 'one')", "site('op', 'two')"]
    host.run(f"mkdir {point}")
    for site in sites:
        call(host, keep(point, site=site), user="root")

    call(host, down(sites[0], purge=True), user="root")
    wait_until(lambda: reads(host, point), "the other cluster's mount")
    call(host, down(sites[1], purge=True), user="root")

    left = f"stat -c %U {point}; ls {point}; ls /etc/systemd/system | grep -E 'flodl-(one|two)'"
    assert host.run(left, check=False).stdout == "root\n"
