"""Each way of confining a data key, with a real sshd and sshfs. sshd's unit denies the other ways."""

import json
import shlex

import pytest
import yaml

from flodl_deploy.access.far_end import Reply, script
from flodl_deploy.access.lines import line_for, refusal
from flodl_modules.module_utils.access.needs import needs_of
from tests.bed.process import wait_until
from tests.deploy.project import Project

pytestmark = pytest.mark.hosts
FOLDER = '/srv/it\'s \\ a "set" $HOME 100% é'
NO_NAMESPACE = "RestrictNamespaces=~user\n"
NO_LANDLOCK = "SystemCallFilter=~landlock_create_ruleset\nSystemCallErrorNumber=ENOSYS\n"
SSH = "-oUserKnownHostsFile=/etc/far_hosts -oBatchMode=yes"
SECRET = "/home/owner/.ssh/id_ed25519"
ROOTS_FILES = "ls /etc/ssh/flodl* /etc/sudoers.d/*flodl*"


class Far:
    """The account `owner` on h4, which has a private key, as h1's data key meets it."""

    def __init__(self, bed):
        self.bed, self.host, self.client = bed, bed["h4"], bed["h1"]
        self.client.write("/etc/far_hosts", bed.known_hosts.read_text())
        made = "ssh-keygen -q -t ed25519 -N '' -C '' -f /etc/data_key; cat /etc/data_key.pub"
        self.key = self.client.run(made).stdout.strip()
        self.host.run("useradd -m -p '*' -s /bin/bash owner")

    def reset(self):
        self.host.run(
            f"""set -e; data={shlex.quote(FOLDER)}
            rm -rf ~owner/.ssh /srv/link; mkdir -p "$data/disk" "$data/alias" ~owner/.ssh; cd "$data"
            ssh-keygen -q -t ed25519 -N '' -f {SECRET}; chown -R owner . ~owner
            echo sample >file; ln -sfn file inner; ln -sfn {SECRET} key; ln -sfn ../../home/owner home"""
        )

    def deny(self, settings):
        self.host.write("/etc/systemd/system/ssh.service.d/deny.conf", f"[Service]\n{settings}")
        self.host.run("systemctl daemon-reload; systemctl reset-failed ssh; systemctl restart ssh")

    def grant(self, folder=FOLDER, login="owner", user="owner", check=False):
        """A folder of None withdraws the key."""
        needs = needs_of({"data_source": folder and f"sshfs://{user}@h4{folder}"})
        line = line_for(needs[0], self.key, "lab", "h1") if needs else ""
        text = script(user, {self.key: line}, folder, check=check)
        done = self.bed.run(["ssh", "-F", self.bed.ssh_config, f"{login}@h4", "sh -s"], input=text)
        reply = Reply.read(done.stdout, done.stderr)
        assert reply.failure is None
        return reply

    def sftp(self, verb, path, user="owner", key="data_key"):
        rest = " /tmp/got" if verb == "get" else ""
        batch = f"{verb} {json.dumps(path, ensure_ascii=False)}{rest}\n"
        return (
            self.client.run(f"sftp -i /etc/{key} {SSH} -b - {user}@h4", input=batch, check=False).returncode
            == 0
        )

    def mount(self, folder):
        source = shlex.quote(f"owner@h4:{folder}")
        flags = "ro,reconnect,dir_cache=no,IdentityFile=/etc/data_key"
        self.client.run(f"mkdir -p /mnt/far; sshfs {source} /mnt/far -o {flags} {SSH} >/dev/null 2>&1")

    def read(self, name):
        return self.client.run(f"timeout 10 cat /mnt/far/{name}", check=False).stdout

    def line(self):
        return self.host.run("cat ~owner/.ssh/authorized_keys", check=False).stdout


@pytest.fixture(scope="module")
def account(bed):
    far = Far(bed)
    yield far
    far.deny("")


@pytest.fixture
def far(account):
    account.reset()
    yield account
    account.client.run("umount -l /mnt/far", check=False)
    account.host.run(f"cd {shlex.quote(FOLDER)}; umount -l disk alias", check=False)


WAYS = {
    "chroot": (NO_NAMESPACE + NO_LANDLOCK, "root"),
    "namespace": (NO_LANDLOCK, "owner"),
    "landlock": (NO_NAMESPACE, "owner"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_data_key_reads_its_folder_and_nothing_else(far, way):
    denied, login = WAYS[way]
    far.deny(denied)
    far.host.run(f"ln -s {shlex.quote(FOLDER)} /srv/link")

    assert far.grant(login=login, check=True).changed
    assert far.host.run(f"{ROOTS_FILES} ~owner/.ssh/[af]*", check=False).stdout == ""
    assert far.grant(login=login).changed and not far.grant(check=True).changed

    far.mount(FOLDER)
    assert far.read("file") == "sample\n"
    far.host.run(f"cd {shlex.quote(FOLDER)}; mount -t tmpfs x disk; echo more >disk/file")
    wait_until(lambda: far.read("disk/file") == "more\n", "the disk that was mounted later")
    assert far.read("inner") == "sample\n"
    assert far.grant("/srv/link", login).changed and far.sftp("get", "/srv/link/inner")
    outside = [SECRET, ".ssh/id_ed25519", "/srv/link/key", "/srv/link/home/.ssh/id_ed25519", "/etc/passwd"]
    assert [path for path in [*outside, f"/srv/link/../..{SECRET}"] if far.sftp("get", path)] == []
    assert not (far.sftp("cd", "/home/owner") or far.sftp("df", "/usr") or far.sftp("rm", "/srv/link/file"))

    far.host.run(f"mount --bind /home {shlex.quote(FOLDER)}/alias")
    assert far.sftp("cd", "/srv/link/alias/owner")
    assert not far.sftp("get", "/srv/link/alias/owner/.ssh/id_ed25519")

    assert far.grant(None, login).changed
    assert far.host.run(f"{ROOTS_FILES} ~owner/.ssh/flodl*", check=False).stdout == ""


def test_a_mount_follows_a_folder_that_is_replaced(far):
    far.deny("")
    far.host.run(f"ln -s {shlex.quote(FOLDER)} /srv/link; mkdir -p /srv/next; echo next >/srv/next/new")
    far.grant("/srv/link")
    far.mount("/srv/link")
    assert far.read("file") == "sample\n"

    far.host.run("ln -sfn /srv/next /srv/link")

    wait_until(lambda: far.read("new") == "next\n", "the new folder")


def test_a_later_mount_costs_no_open_file_where_mounts_are_shared_as_under_systemd(far):
    far.deny("")
    far.host.run("mkdir /srv/pool; mount -t tmpfs --make-shared x /srv/pool; mkdir /srv/pool/disk")
    far.grant("/srv/pool")
    far.mount("/srv/pool")
    login = far.host.run("pgrep -u owner -x sftp-server").stdout

    far.host.run("mount -t tmpfs x /srv/pool/disk; echo more >/srv/pool/disk/file; sleep 1.5")

    wait_until(lambda: far.read("disk/file") == "more\n", "the disk that was mounted later")
    assert far.host.run("pgrep -u owner -x sftp-server").stdout == login


def test_with_no_way_an_account_with_private_keys_is_not_served(far):
    far.deny("")
    far.grant("/srv")
    far.deny(NO_NAMESPACE + NO_LANDLOCK)
    assert not far.sftp("ls", "/srv")  # the line fails closed

    far.host.run(f"mv {SECRET} /root/aside")
    assert far.grant("/srv").plain == ("data",) and far.sftp("ls", "/srv")
    assert far.line().startswith('restrict,command="internal-sftp -R" ssh-ed25519 ')

    far.host.run(f"mv /root/aside {SECRET}")
    reply = far.grant("/srv")
    finding = refusal({"user": "owner", "host": "h4", "folder": "/srv"}, reply.refused, reply.private_key)
    assert far.line() == "" and not far.sftp("ls", "/srv")
    assert finding.code == "far-holds-keys" and SECRET in finding.cause and "useradd" in finding.fix


def test_a_home_is_served_only_while_it_has_no_private_key_and_never_with_its_ssh_folder(far):
    far.deny("")
    assert all(
        far.grant(folder).refused for folder in ("/home", "/home/owner", "/home/owner/.ssh", "/srv/..")
    )
    assert far.line() == ""

    far.host.run(f"rm {SECRET}")
    assert not far.grant("/home/owner").refused
    assert far.sftp("get", "/home/owner/.profile") and not far.sftp("get", "/home/owner/.ssh/authorized_keys")


def test_a_mistyped_folder_leaves_the_line_and_an_edited_program_is_kept_aside(far):
    far.deny("")
    far.grant("/srv")
    line = far.line()
    assert far.grant("/srv/typo").refused.startswith("unreadable") and far.line() == line

    far.host.run("echo '# mine' >>~owner/.ssh/flodl-confine.py")
    (kept,) = far.grant("/srv").kept
    assert far.host.run(f"tail -n1 {kept}", user="owner").stdout == "# mine\n"
    assert not far.grant("/srv").changed


ECHO = """
import hashlib, socketserver
class Digest(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(hashlib.md5(self.rfile.read()).digest())
socketserver.ThreadingTCPServer.request_queue_size = 32
socketserver.ThreadingTCPServer(("127.0.0.1", 1400), Digest).serve_forever()
"""
DIAL = """
import hashlib, os, socket, sys
sys.path.insert(0, "/opt/lib")
from types import SimpleNamespace as Record
from flodl_modules.module_utils.agent.tunnel import way_to_launcher
options = ["UserKnownHostsFile=/etc/far_hosts"]
ssh = {"target": "h4", "user": "owner", "identity_file": "/etc/tunnel_key", "options": options}
recipe = Record(ssh=ssh, controller_host="127.0.0.1", controller_port=int(sys.argv[1]))
with way_to_launcher(recipe, Record(keys=None)) as address:
    links = {socket.create_connection(address, 30): os.urandom(1 << 20) for _ in range(12)}
    for link, sent in links.items():
        link.sendall(sent)
        link.shutdown(socket.SHUT_WR)
    print(sum(link.makefile("rb").read() == hashlib.md5(sent).digest() for link, sent in links.items()))
"""


def test_the_keys_of_clones_are_confined_and_an_agent_tunnels_through_the_relay(far, tmp_path):
    far.deny("")
    far.host.run(f"systemd-run --quiet python3 -c {shlex.quote(ECHO)}")
    project = Project(tmp_path, None, far.bed)
    join = {"bin": "train", "ssh": {"target": "h4", "user": "owner"}, "controller": "127.0.0.1:1400"}
    join["data_source"] = f"sshfs://owner@h4{FOLDER}"
    project.file.write_text(yaml.safe_dump({"join": join, "deploy": {"ssh_config": str(far.bed.ssh_config)}}))

    printed = [project.cli("authorize", "keys").stdout for _ in range(2)]

    assert [(text.count(" changed"), text.count(" no change")) for text in printed] == [(2, 0), (0, 2)]
    far.client.write("/etc/tunnel_key", (tmp_path / "keys/tunnel_key").read_text(), 0o600)
    far.client.write("/etc/clone_key", (tmp_path / "keys/data_key").read_text(), 0o600)
    assert far.sftp("cd", "/srv", key="clone_key") and not far.sftp("get", SECRET, key="clone_key")
    assert far.client.run("python3 - 1400", input=DIAL).stdout == "12\n"  # more than sshd's MaxSessions
    assert "is forbidden there" in far.client.run("python3 - 22", input=DIAL, check=False).stderr
    assert far.client.run("ls -d /tmp/flodl-*; pgrep -f 'flodl-[r]elay'", check=False).stdout == ""

    project.cli("authorize", "keys", "--withdraw")
    assert far.host.run("cat ~owner/.ssh/authorized_keys ~owner/.ssh/flodl*", check=False).stdout == ""


def test_roots_own_key_is_confined_too(far):
    far.deny(NO_NAMESPACE + NO_LANDLOCK)
    far.grant("/srv", "root", "root")

    assert far.sftp("ls", "/srv", "root") and not far.sftp("get", SECRET, "root")
    far.grant(None, "root", "root")


def test_an_admins_chroot_is_left_to_confine(far):
    far.host.write("/etc/ssh/sshd_config.d/owner.conf", "Match User owner\nChrootDirectory /usr\n")
    far.deny("")
    try:
        assert far.grant("/share", "root").plain
        assert far.sftp("cd", "/share") and not far.sftp("get", SECRET)
    finally:
        far.host.run("rm /etc/ssh/sshd_config.d/owner.conf; systemctl restart ssh")
