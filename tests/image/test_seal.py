"""Sealing, on scratch roots."""

import hashlib
import os
from pathlib import Path

import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.image.builder import marks, runs_the_playbook
from flodl_modules.module_utils.image.seal import Disk, Sealing

from .support import TOKEN

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA\n-----END OPENSSH PRIVATE KEY-----\n"
SOUGHT = [hashlib.sha256(TOKEN.encode()).hexdigest()]
HOST = "srv/flodl/clusters/lab/hosts/image-cpu"
REMOVED = {
    **dict.fromkeys(("etc/ssh/ssh_host_rsa_key", "root/.ssh/id_rsa", "home/op/.ssh/old/work"), KEY),
    **dict.fromkeys(("opt/tunnel", f"{HOST}/ssh/tunnel", "etc/flodl/lab/key"), KEY),
    **dict.fromkeys(("etc/flodl/lab/token", "etc/credstore/flodl.token", f"{HOST}/releases/a/token"), TOKEN),
    **dict.fromkeys(("var/lib/cloud/seed/nocloud/user-data", "home/op/.bash_history"), TOKEN),
    **dict.fromkeys(("root/.flodl/clusters/lab/control/a/token", "var/log/syslog.1"), TOKEN),
    **dict.fromkeys(("var/lib/flodl/lab/identity.json", f"{HOST}/state/identity.json"), "{}"),
    **dict.fromkeys(("var/lib/dbus/machine-id", "var/log/journal/a/b", "var/lib/dhcp/a.leases"), "x"),
    **dict.fromkeys(("home/op/.ssh/authorized_keys", "root/.ssh/id_rsa.pub", f"{HOST}/logs/join.log"), "x"),
}
REMOVED["var/lib/flodl-network/lab/private.key"] = REMOVED["etc/systemd/system/flodl-lab-network.service"] = (
    "x"
)
EMPTIED = {"etc/machine-id": "a" * 32, "var/log/apt/history.log": TOKEN}
KEPT = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nop:x:1000:1000::/home/op:/bin/sh\nnobody:x:9:9::/:/bin/false\n",
    **dict.fromkeys(("etc/ssh/sshd_config", "home/op/.ssh/config", "home/op/.ssh/known_hosts"), "x"),
    **dict.fromkeys((f"{HOST}/ssh/known_hosts", f"{HOST}/envs/a/b", f"{HOST}/source/run/out"), "x"),
    **dict.fromkeys(("var/lib/cloud/scripts/per-boot/a", "etc/credstore/other"), "x"),
    "etc/checksums": f"{TOKEN}00 {'b' * 32}",
}


def fill(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def contents(root):
    return {str(file.relative_to(root)): file.read_text() for file in root.rglob("*") if file.is_file()}


@pytest.fixture
def root(tmp_path):
    fill(tmp_path / "root", REMOVED | EMPTIED | KEPT)
    return tmp_path / "root"


def seal(root, *, check=False, disk=None, kept=()):
    return Sealing(disk or Disk(root), root / "srv/flodl", root / "opt/tunnel").seal(
        SOUGHT, kept, check=check
    )


def test_a_seal_takes_identity_and_secrets_and_nothing_else(root):
    (root / "var/lib/cloud/instance").symlink_to("instances/gone")

    foreseen = seal(root, check=True)
    assert contents(root) == REMOVED | EMPTIED | KEPT
    done = seal(root)

    assert contents(root) == KEPT | dict.fromkeys(EMPTIED, "")
    assert os.listdir(root / "var/lib/cloud") == ["scripts"]
    assert done == foreseen
    assert len(done) == 8
    assert seal(root) == []


@pytest.mark.parametrize("file", [f"{HOST}/source/run/fdl.yml", "home/op/notes", "var/lib/app/settings"])
def test_a_token_that_would_stay_is_refused_before_anything_goes(root, file):
    fill(root, {file: f"join:\n  token: {TOKEN.upper()}\n"})
    before = contents(root)

    with pytest.raises(Refusal, match=f"{file}.*token-in-image") as refusal:
        seal(root)

    assert TOKEN not in str(refusal.value)
    assert contents(root) == before


def test_a_private_key_elsewhere_stops_the_seal_unless_the_file_keeps_it(root):
    fill(root, {"etc/ssl/private/site.key": KEY})
    before = contents(root)
    with pytest.raises(Refusal, match=r"/etc/ssl/private/site\.key.*key-in-image"):
        seal(root, kept=["/opt/*"])
    assert contents(root) == before

    assert seal(root, kept=["/etc/ssl/*.key"])
    assert (root / "etc/ssl/private/site.key").exists()


def test_what_is_mounted_or_linked_from_elsewhere_is_left_alone(root, tmp_path):
    """As a home on NFS is, or a link that leads out of the root."""
    fill(tmp_path / "outside", {"id_rsa": KEY, "log": "x"})
    (root / "root/.ssh").rename(root / "root/old")
    (root / "root/.ssh").symlink_to(tmp_path / "outside")
    (root / "var/log/linked").symlink_to(tmp_path / "outside/log")
    disk = Disk(root)
    disk.foreign.add(root / "home")
    home = contents(root / "home")

    seal(root, disk=disk, kept=["/root/old/*"])

    assert contents(tmp_path / "outside") == {"id_rsa": KEY, "log": "x"}
    assert contents(root / "home") == home


def test_a_machine_is_known_by_its_boot_and_its_folders(tmp_path):
    own, status = marks(), tmp_path.stat()
    assert runs_the_playbook(own, [])
    assert not runs_the_playbook({**own, "boot": "another, though from the same image"}, [])
    assert runs_the_playbook({**own, "boot": ""}, [])
    shared_home = {**own, "folders": [[status.st_dev, status.st_ino]]}
    assert runs_the_playbook(shared_home, [Path("/nowhere"), tmp_path])
