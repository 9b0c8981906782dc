"""The roles access and data through Ansible. The tests of each class share their hosts' state."""

import json
import re
import shlex

import pytest
import yaml

from tests.bed.process import wait_until
from tests.deploy.project import Project, changes

from .lab import DATA, FOREIGN_LINES, SOURCE, TREE, call, reads, sshfs_pids

pytestmark = pytest.mark.hosts
USERS = {"h1": "root", "h2": "svc", "h3": "op"}
POINTS = {"h1": "/flodl/data", "h2": "/flodl/data", "h3": "/home/op/my $data"}
PLAIN = 'restrict,command="internal-sftp -R"'
AUTHORIZED = "/home/store/.ssh/authorized_keys"


def play(project, inventory, *arguments, roles=("access", "data"), hosts="all", **options):
    book = [{"hosts": hosts, "gather_facts": False, "roles": [f"flodl.cluster.{role}" for role in roles]}]
    (project.folder / "play.yml").write_text(yaml.safe_dump(book))
    env = {"ANSIBLE_INVENTORY_ENABLED": "flodl.cluster.fdl,yaml", "ANSIBLE_PIPELINING": "1"}
    arguments = ["-i", inventory, "play.yml", "-e", "ansible_become_password=sesame", *arguments]
    return project.run("ansible-playbook", *arguments, env=env, **options)


def ssh_of(host, purpose, user, cluster="lab"):
    """The ssh command of a service, with one of its keys."""
    options = (
        f"ssh_options(site(None, {cluster!r}, {host.name!r}).layout.root / 'ssh', {purpose!r}, None, [])"
    )
    return shlex.join(["ssh", *(f"-o{option}" for option in call(host, options, user)["result"])])


def far_lines(bed):
    return bed["h4"].run(f"grep -a flodl-deploy: {AUTHORIZED}", check=False).stdout.splitlines()


@pytest.fixture(scope="module")
def project(bed, tmp_path_factory):
    bed["h2"].run("useradd -m svc; echo 'umask 077' >>/etc/profile")
    for name in ("h2", "h4"):
        bed[name].grant_sudo("op", "sesame")
    return Project(tmp_path_factory.mktemp("data"), None, bed)


@pytest.fixture(scope="module")
def runs(bed, project):
    join = {
        "ssh": {"target": "h4", "user": "store"},
        "data_source": SOURCE,
        "source": {"from": f"git+ssh://store@h4{TREE}#v1", "bin": "train"},
    }
    hosts = {
        "h1": {},
        "h2": {"ssh": {"user": "op"}, "become": True, "user": "svc"},
        "h3": {"ssh": {"user": "op"}, "join": {"data_path": "~/my $data"}},
    }
    deploy = {"name": "lab", "ssh_config": str(bed.ssh_config), "hosts": hosts}
    project.file.write_text(yaml.safe_dump({"join": join, "deploy": deploy}))
    checked = play(project, project.file, "--check", "--diff")
    left = [host.run("ls -d /flodl {/root,/home/*}/.flodl/*/lab", check=False).stdout for host in bed.hosts]
    return checked, [*left, *far_lines(bed)], play(project, project.file)


class TestFromTheFile:
    """h1 logs in as root, h2 has sudo and another service user, and h3 has no sudo."""

    def test_check_mode_reports_and_changes_nothing(self, runs):
        checked, left, _ = runs

        assert all(changes(checked).values()) and "mount store@h4:/srv/my data" in checked.stdout
        assert not any(left)

    @pytest.mark.parametrize("name", USERS)
    def test_the_services_user_reads_and_cannot_write(self, bed, runs, name):
        write = bed[name].run(f"touch {shlex.quote(POINTS[name])}/new", user=USERS[name], check=False)

        assert reads(bed[name], POINTS[name], USERS[name])
        assert "Read-only file system" in write.stderr

    def test_each_host_has_a_line_for_each_purpose_and_other_lines_stay(self, bed, runs):
        tags = sorted(line.rpartition(" ")[2] for line in far_lines(bed))
        head = bed["h4"].run(f"head -c {len(FOREIGN_LINES) + 1} {AUTHORIZED} | od -An -v -tx1").stdout

        assert tags == [f"flodl-deploy:lab:{h}:{use}" for h in USERS for use in ("data", "source", "tunnel")]
        assert bytes.fromhex(head) == FOREIGN_LINES + b"\n"

    @pytest.mark.parametrize("purpose", ["tunnel", "data", "source"])
    def test_a_key_does_its_one_job_and_nothing_else(self, bed, runs, purpose):
        ssh = ssh_of(bed["h2"], purpose, "svc")
        sftp = f"sftp {ssh.removeprefix('ssh')} -b - store@h4"
        git = f"GIT_SSH_COMMAND={shlex.quote(ssh)} git"
        tries = {
            "shell": f"{ssh} store@h4 'touch /tmp/shell'; false",
            "controller": f"{ssh} store@h4 flodl-relay 127.0.0.1:1337 2>&1 | grep 'nothing listens'",
            "other relay": f"{ssh} store@h4 flodl-relay 127.0.0.1:22 | grep SSH",
            "socket": f"{ssh} -v -R /tmp/socket:localhost:22 store@h4 2>&1 | grep 'd success'",
            "other port": f"{ssh} -W 127.0.0.1:22 store@h4 | grep SSH",
            "listen": f"{ssh} -v -R 4000:localhost:22 store@h4 2>&1 | grep 'd success'",
            "read data": f"echo ls {shlex.quote(json.dumps(DATA, ensure_ascii=False))} | {sftp}",
            "other data": f"echo ls /srv/other | {sftp}",
            "far keys": f"echo get /home/store/.ssh/authorized_keys | {sftp}",
            "write data": f"echo mkdir {shlex.quote(json.dumps(DATA + '/new', ensure_ascii=False))} | {sftp}",
            "read source": f"{git} clone -q --depth 1 -b v1 {shlex.quote('ssh://store@h4' + TREE)} clone",
            "other source": f"{git} ls-remote ssh://store@h4/srv/other.git",
            "push": f"{git} -C clone push origin HEAD:refs/heads/new",
        }
        script = "".join(f"({one}) </dev/null >&2 && echo {name}\n" for name, one in tries.items())

        allowed = bed["h2"].run(f"rm -rf clone\n{script}true", user="svc")

        wanted = {"tunnel": "controller", "data": "read data", "source": "read source"}[purpose]
        assert allowed.stdout.splitlines() == [wanted], allowed.stderr
        assert bed["h4"].run("test -e /tmp/shell", check=False).returncode == 1

    def test_the_mounts_return_after_a_reboot_and_a_second_run_changes_nothing(self, bed, project, runs):
        bed["h4"].kill()  # so that the first attempts fail
        bed["h2"].reboot()
        bed["h3"].reboot()
        bed["h4"].boot()
        for name in USERS:
            wait_until(lambda: reads(bed[name], POINTS[name], USERS[name]), f"the mount on {name}")  # noqa: B023

        again = play(project, project.file)

        assert changes(again) == dict.fromkeys(USERS, 0) and "WARNING" not in again.output

    def test_the_first_releases_line_is_replaced_under_a_reader(self, bed, project, runs):
        host, far = bed["h1"], bed["h4"]
        confined = sorted(far_lines(bed))
        far.run(f"sed -i '/:data$/s/.*\" /{PLAIN} /' {AUTHORIZED}; rm ~store/.ssh/flodl-confine.py")
        far.run(f"head -c 9M /dev/zero >{shlex.quote(DATA)}/large")
        host.run("systemctl restart 'flodl-lab-h1-data-*'")
        wait_until(lambda: reads(host, POINTS["h1"], "root"), "a mount by the old line")
        mounted = sshfs_pids(host, POINTS["h1"])
        reader = "exec </flodl/data/large; until [ -e /run/go ]; do sleep 0.2; done; cat | wc -c >/run/read"
        host.run(f"systemd-run --quiet sh -c {shlex.quote(reader)}")

        assert changes(play(project, project.file, hosts="h1")) == {"h1": 1}

        assert [line for line in confined if ":h1:" in line] == sorted(
            x for x in far_lines(bed) if ":h1:" in x
        )
        host.run("touch /run/go")
        wait_until(lambda: host.run("cat /run/read", check=False).stdout, "the reader")
        assert host.run("cat /run/read").stdout == f"{9 << 20}\n"
        host.run("kill $(pgrep -f '^ssh .*store@h4')")
        wait_until(lambda: host.run("stat -f /flodl/data", check=False).returncode == 0, "a new login")
        wait_until(lambda: reads(host, POINTS["h1"], "root"), "a read through it")
        assert sshfs_pids(host, POINTS["h1"]) == mounted

    def test_a_home_with_private_keys_is_refused_and_the_mount_keeps_its_line(self, bed, project, runs):
        bed["h4"].run("ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519", user="store")
        before, home = far_lines(bed), "flodl_data_source=sshfs://store@h4/home/store"

        run = play(project, project.file, "-e", home, hosts="h1", expect=2)

        bed["h4"].run("rm .ssh/id_ed25519*", user="store")
        assert "[far-holds-keys]" in run.stdout and "useradd" in run.stdout
        assert far_lines(bed) == before and reads(bed["h1"], POINTS["h1"], "root")

    def test_absent_leaves_no_mount_no_unit_no_key_and_no_line(self, bed, project, runs):
        absent = ["-e", "flodl_data_state=absent", "-e", "flodl_access_state=absent"]
        play(project, project.file, *absent, roles=("data", "access"))

        for name in USERS:
            found = "find /etc/systemd /root /home -name 'flodl-lab-*' -o -path '*/.flodl/*/ssh'"
            assert bed[name].run(f"findmnt -t fuse.sshfs; {found}").stdout == ""
        assert far_lines(bed) == [] and bed["h4"].run("ls ~store/.ssh").stdout == "authorized_keys\n"


@pytest.fixture(scope="module")
def own_run(bed, project):
    bed["h3"].run("useradd -m -p '*' nas")
    bed["h3"].write("/etc/ssh/sshd_config.d/nas.conf", "Match User nas\nForceCommand internal-sftp -R\n")
    bed["h4"].write("/etc/ssh/sshd_config.d/store.conf", "DenyUsers store@198.18.0.254\n")
    for name in ("h3", "h4"):
        bed[name].run("systemctl restart ssh")
    hosts = {
        "h1": {"flodl_access_source": f"rsync://store@h4:{TREE}"},
        "h2": {"ansible_user": "op", "flodl_data_source": "sshfs://nas@h3/usr/share"},
        "h4": {"ansible_user": "op", "ansible_become": True},
    }
    shared = {
        "ansible_ssh_common_args": f"-F {bed.ssh_config}",
        "ansible_python_interpreter": "python3",
        "flodl_access_ssh_config": str(bed.ssh_config),
    }
    (project.folder / "hosts.yml").write_text(yaml.safe_dump({"all": {"hosts": hosts, "vars": shared}}))
    return play(project, "hosts.yml", roles=["access"], expect=2)


class TestInAPlayOfOnesOwn:
    """No cluster file. h4 is in the inventory and lets only op in. h3 is a NAS that runs no command."""

    def test_an_rsync_key_reads_its_tree_alone(self, bed, own_run):
        ssh = ssh_of(bed["h1"], "source", "root", "default")
        rsync, tree = f"rsync -a -e {shlex.quote(ssh)}", shlex.quote(f"store@h4:{TREE}/")
        tries = {
            "read": f"{rsync} --exclude=.git/ {tree} copy/ && grep code copy/main.c",
            "other": f"{rsync} store@h4:/srv/other/ other/",
            "parent": f"{rsync} {tree}../other/ other/",
            "link": f"{rsync} --copy-unsafe-links {tree} links/",
            "write": f"{rsync} /etc/hostname {tree}",
            "shell": f"{ssh} store@h4 true",
        }
        script = "".join(f"({one}) </dev/null >&2 && echo {name}\n" for name, one in tries.items())

        allowed = bed["h1"].run(f"{script}true")

        assert allowed.stdout == "read\n", allowed.stderr
        assert re.search(r"^h1 .*failed=0", own_run.stdout, re.M) and changes(own_run)["h4"] == 0

    def test_a_far_end_that_cannot_be_changed_passes_once_its_admin_adds_the_line(
        self, bed, project, own_run
    ):
        line = re.search(r"restrict,command=.*?flodl-deploy:default:h2:data", own_run.stdout)[0].replace(
            "\\", ""
        )
        assert "far-login-refused" in own_run.stdout and "~nas/.ssh/authorized_keys" in own_run.stdout

        bed["h3"].write("/home/nas/.ssh/authorized_keys", line + "\n")
        again = play(project, "hosts.yml", roles=["access"], hosts="h2")

        assert changes(again) == {"h2": 0} and "[far-not-confined]" in again.stderr
        mount = ["hosts.yml", "-e", "flodl_data_path=/home/op/nas"]
        assert changes(play(project, *mount, roles=["data"], hosts="h2")) == {"h2": 1}
        assert bed["h2"].run("timeout 60 ls /home/op/nas", user="op").stdout.split().count("doc") == 1
        play(project, *mount, "-e", "flodl_data_state=absent", roles=["data"], hosts="h2")
        bed["h3"].write("/home/nas/.ssh/id_ed25519", bed.key.read_text())
        assert "[far-holds-keys]" in play(project, "hosts.yml", roles=["access"], hosts="h2", expect=2).stdout


def test_a_listed_worker_only_has_its_data_path_verified(bed, project):
    worker = {"host": "h1", "local_devices": "all", "nccl_socket_ifname": "eth0", "path": "/opt"}
    file = {
        "cluster": {
            "controller": {"host": "h1", "path": "/opt", "join": {"open_admission": True}},
            "workers": [{**worker, "data_path": "/nowhere"}],
        },
        "join": {"bin": "train", "data_source": f"sshfs://store@h4{DATA}"},
        "deploy": {"name": "listed", "ssh_config": str(bed.ssh_config)},
    }
    project.file.write_text(yaml.safe_dump(file))

    run = play(project, project.file, expect=2)

    assert "/nowhere does not exist. [data-missing]" in run.stdout
    assert changes(run) == {"h1": 0}
