"""One image of floDl's workload, baked in a chroot as Packer would, and three clones of it.

h1 is the builder, and then a clone like h2 and h3. h4 has the launcher, behind a tunnel, and the data.
Every libtorch here is a stand-in, whose one function says which variant it is.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from flodl_modules.module_utils.system.programs import HEADERS
from tests.deploy.project import BIN, Project, changes
from tests.libtorch.archive import library, small_archive

from .support import CONTROL_NODE, INPUTS, TOKEN, UNIT, await_line, eventually, journal, secrets_on

pytestmark = pytest.mark.hosts
HERE = Path(__file__).parent
ANSWERS = {"cu128": 128, "rocm7.0": 70, "cpu": 1}
CARDS = {"h1": [{"arch": "sm_89"}], "h2": [{"vendor": "amd", "arch": "gfx1100"}], "h3": []}
BUILD = r"cc train.c -o train -DFEATURE=\"$FDL_GPU_FEATURE\" -I$LIBTORCH_PATH/include -ltorch"
BUILD += " -L$LIBTORCH_PATH/lib"
# Logins land in a root with no /run and no /sys, where no systemd answers.
CHROOT = """set -e
mkdir /mnt/root; mount --bind / /mnt/root; mount -t proc proc /mnt/root/proc; mount --rbind /dev /mnt/root/dev
mkdir -p /run/systemd/system/ssh.service.d; cd /run/systemd/system/ssh.service.d
printf '%s\\n' [Service] ExecStart= 'ExecStart=/usr/sbin/sshd -D -o ChrootDirectory=/mnt/root' > chroot.conf
systemctl daemon-reload; systemctl restart ssh
cp -r /mnt/tests/program /srv/program
"""
USED = f"""set -e
mkdir -m 700 .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/work; cp .ssh/work.pub .ssh/authorized_keys
echo 'fdl join --token {TOKEN}' > .bash_history
"""


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    for variant, answer in ANSWERS.items():
        code = library(f"int torch_answer(void) {{ return {answer}; }}")
        small_archive(folder / "mirror", variant, files={"libtorch/lib/libtorch.so": code})
    tests = shutil.copytree(HERE.parent / "training", folder / "tests", ignore=lambda *_: ["program"])
    shutil.copytree(HERE / "program", tests / "program")
    shutil.copy(HERE.parent / "training/program/agent.h", tests / "program")
    with make_bed(4, binds={"/mnt/tests": tests, **CONTROL_NODE}) as bed:
        project = Project(folder, None, bed)
        content = {
            "join": {
                "token": TOKEN,
                "ssh": {"target": "h4", "user": "op"},
                "libtorch": "auto",
                "source": {"from": "file:///srv/program", "build": BUILD, "bin": "train"},
                "data_source": "sshfs://op@h4/home/op/data",
                "sig_probe": False,
            },
            "deploy": {"user": "op", "ssh_config": str(bed.ssh_config), "libtorch_mirror": "mirror"},
        }
        project.file.write_text(yaml.safe_dump(content))
        (folder / "packer.ini").write_text("default ansible_host=h1 ansible_user=root ansible_port=22\n")
        bed["h1"].run(USED, user="op")
        bed["h1"].run(CHROOT)
        for header in (*HEADERS["nvidia"], *HEADERS["amd"]):  # in place of both vendors' toolkits
            bed["h1"].write(f"/usr/local/include/{header}", "")
        yield project


def bake(project, *arguments, **options):
    own = ["-i", "packer.ini", "-e", "flodl_config=fdl.cluster.yml"]
    env = {"ANSIBLE_COLLECTIONS_PATH": str(HERE.parents[1] / "collections")}
    return project.run("ansible-playbook", *own, "flodl.cluster.image", *arguments, env=env, **options)


@pytest.fixture(scope="module")
def baked(project):
    return bake(project, "-vvv")


@pytest.fixture(scope="module")
def disk(project, baked):
    builder = project.bed["h1"]
    builder.run(
        f"mkdir -p /var/lib/cloud/instances/i-1; echo {TOKEN} | tee {INPUTS}/token /var/log/setup.log"
    )
    builder.run(f"echo {TOKEN} > /var/lib/cloud/instances/i-1/user-data.txt")
    builder.run(f"logger {TOKEN}; journalctl --sync; journalctl --relinquish-var")  # none runs in a chroot
    project.builders_identity = identity(builder)
    project.sealing = bake(project, "-e", "flodl_seal=true")
    return builder.save()


def identity(host):
    return host.run("cat /etc/machine-id /etc/ssh/ssh_host_ed25519_key.pub").stdout.splitlines()


@pytest.fixture(scope="module")
def clones(project, disk):
    """h1 finds its secrets in files, h2 in credentials, and h3 gets them only later."""
    bed = project.bed
    bed["h4"].run("mkdir data; echo sample > data/a", user="op")
    project.cli("authorize", "keys")
    keys = project.keys = {file.name: file.read_text() for file in (project.folder / "keys").iterdir()}
    launch(project)
    env = {name: f"FLODL_TESTING_GPU_JSON={json.dumps(cards)}\n" for name, cards in CARDS.items()}
    first, second = ({**keys, "token": TOKEN, "env": env[name]} for name in ("h1", "h2"))
    bed["h1"].clone(disk, {f"{INPUTS}/{name}": text for name, text in first.items()})
    bed["h2"].clone(disk, credentials={f"flodl.{name}": text for name, text in second.items()})
    bed["h3"].clone(disk, {f"{INPUTS}/env": env["h3"]})
    return bed.hosts[:3]


def launch(project):
    start = f"systemd-run --unit launcher python3 /mnt/tests/launcher.py 1337 {TOKEN}"
    project.bed["h4"].run(f"systemctl stop launcher; {start}")


def members(project):
    state = project.bed["h4"].run("curl -s http://127.0.0.1:1337/seen.json", check=False).stdout
    return {member["host"]: member for member in json.loads(state or "{}").get("members", ())}


def test_a_bake_needs_no_systemd_gpu_or_controller_and_starts_nothing(project, baked):
    builder = project.bed["h1"]
    assert "default: baked with cu128, rocm7.0, cpu" in baked.stdout
    assert builder.run(f"systemctl is-enabled {UNIT}").stdout == "enabled\n"
    assert builder.run("pgrep -f 'app[.]pyz'; findmnt -t fuse.sshfs", check=False).stdout == ""
    assert "Accepted" not in project.bed["h4"].run("journalctl -u ssh").stdout
    assert TOKEN not in baked.output


def test_only_a_seal_removes_anything_and_a_second_bake_changes_nothing(project, baked, request):
    project.bed["h1"].run("test -s /etc/machine-id && ls /etc/ssh/ssh_host_ed25519_key ~op/.ssh/work")
    request.getfixturevalue("disk")
    assert changes(project.sealing) == {"default": 1}
    assert re.search(r"Seal the builder\] \*+\n(.*\n)*?changed: \[default\]", project.sealing.stdout)


def test_f25_the_saved_disk_has_no_identity_token_or_private_key(disk):
    assert secrets_on(disk, TOKEN) == []
    assert (disk.folder / "etc/machine-id").read_text() == ""
    gone = ("etc/ssh/ssh_host*", "home/op/.ssh/*", "var/lib/flodl/*", "var/lib/cloud/*", "var/log/journal/*")
    assert [path for pattern in gone for path in disk.folder.glob(pattern) if not path.is_char_device()] == []


def test_a_clone_waits_for_its_token_and_key(project, clones):
    late = clones[2]
    await_line(late, "Waiting for the token and the key")
    for name, key in project.keys.items():
        late.write(f"{INPUTS}/{name}", key)
    late.write(f"{INPUTS}/token", TOKEN[:9])
    await_line(late, "token is not 32 hex digits")
    late.write(f"{INPUTS}/token", TOKEN)
    await_line(late, "offers no NVIDIA or AMD GPU")


def test_three_clones_activate_three_variants_and_run_the_build_for_theirs(project, clones):
    eventually(lambda: len(members(project)) == 2, "both clones with a GPU to join", clones)

    active = [host.run("cat ~/.flodl/libtorch/.active", user="op").stdout.strip() for host in clones]

    assert active == ["precompiled/cu128", "precompiled/rocm70", "precompiled/cpu"]
    ran = {member["libtorch"]: member["result"] for member in members(project).values()}
    assert ran == {"precompiled/cu128": "128:cuda:sample", "precompiled/rocm70": "70:rocm:sample"}
    assert not any("building" in journal(host) for host in clones)


def test_f25_clones_with_one_host_name_are_distinct_machines_that_ssh_can_reach(project, clones):
    assert {host.run("hostname").stdout for host in clones} == {"h1\n"}
    assert all(re.fullmatch("h1-[0-9a-f]{8}", name) for name in members(project))
    lines = [line for host in clones for line in identity(host)] + project.builders_identity
    assert len(set(lines)) == 8
    project.bed.known_hosts.write_text(f"h2 {identity(clones[1])[1]}\n")
    assert project.bed.run(["ssh", "-F", project.bed.ssh_config, "op@h2", "true"]).returncode == 0


def test_a_clone_keeps_its_name_across_a_boot_and_a_credential_off_its_disk(project, clones):
    name = await_line(clones[1], r"this is (\S+),")[1]
    before = members(project)[name]

    clones[1].reboot()
    launch(project)  # the old window would refuse its name

    eventually(lambda: members(project).get(name, before) != before, "it to join again", clones)
    assert {Path(file).name[:9] for file in secrets_on(clones[1].save(), TOKEN)} == {"ssh_host_"}


def test_the_machine_that_runs_the_playbook_is_sealed_only_with_a_second_word(project):
    """h4 is its own control node here. An alias and a login through ssh must not hide that."""
    host = project.bed["h4"]
    host.write("/root/fdl.cluster.yml", "join: {bin: /bin/true}\ndeploy: {hosts: {far: {ssh: 127.0.0.1}}}\n")
    host.run(
        "ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cp .ssh/id_ed25519.pub .ssh/authorized_keys;"
        "ssh-keyscan 127.0.0.1 > .ssh/known_hosts"
    )
    before = identity(host)

    refused = host.run(f"{BIN}/fdl-deploy image --seal", check=False, timeout=300)

    assert (refused.returncode, "[seal-this-machine]" in refused.stderr) == (2, True), refused.stderr
    assert identity(host) == before
    assert host.run("ls /usr/local/lib/flodl", check=False).returncode
    sealed = host.run(f"{BIN}/fdl-deploy image --seal --this-machine --json", timeout=300)
    assert [(row["state"], row["variants"]) for row in json.loads(sealed.stdout)["hosts"]] == [
        ("sealed", ["any"])
    ]
    assert host.run("cat /etc/machine-id /etc/ssh/ssh_host* .ssh/id*", check=False).stdout == ""
