"""The roles through real ssh, and packages through real apt. h1 is the origin, and h2 builds."""

import json
import shlex

import pytest
import yaml

from tests.deploy.project import REPO, Project, changes
from tests.libtorch.archive import library

from .support import until

pytestmark = pytest.mark.hosts

# A package for each folder under /srv/debs, in a repository that is this host's only one.
PUBLISH = """\
set -e
cd /srv/debs
for name in */; do
  name=${name%/}
  mkdir -p $name/DEBIAN
  printf 'Package: %s\\nVersion: 99\\nArchitecture: all\\nMaintainer: x\\nDescription: x\\n' $name \\
    >$name/DEBIAN/control
  dpkg-deb -Znone --build $name >/dev/null
  cat $name/DEBIAN/control
  printf 'Filename: ./%s.deb\\nSize: %s\\n' $name $(stat -c %s $name.deb)
  printf 'SHA256: %s\\n\\n' $(sha256sum $name.deb | cut -c-64)
done >Packages
rm -rf /etc/apt/sources.list.d/* /var/lib/apt/lists/* /var/lib/dpkg/triggers/File
echo 'deb [trusted=yes] file:/srv/debs ./' >/etc/apt/sources.list
"""
CALL = """\
import json, sys
sys.path.insert(0, "/opt/code")
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.packages import *
try:
    print(json.dumps(ensure_packages(NEEDS, service_account("op"), stall=STALL, check=False)))
except Refusal as refusal:
    print(json.dumps(str(refusal)))
"""
HOLD_LOCK = "import fcntl, time; f = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(f, fcntl.LOCK_EX)"
MANIFEST = """\
build: >-
  echo at the gate; until [ -e /tmp/gate ]; do sleep 0.1; done;
  cc main.c -L"$LIBTORCH_PATH/lib" -ltorch -o train
bin: train
args: ['7']
run: abc
"""
MAIN = "int torch_answer(void); int main(void) { return torch_answer(); }"
ORIGIN = """\
set -e
cd /srv/run/tree
git init -q && git add main.c && git -c user.name=t -c user.email=t@example.org commit -qm v1 && git tag v1
chown -R op: /srv/run
install -d -o op -m 700 ~op/.ssh
"""


@pytest.fixture(scope="module")
def bed(make_bed, tmp_path_factory):
    libtorch = tmp_path_factory.mktemp("libtorch")
    libtorch.chmod(0o755)
    (libtorch / "lib").mkdir()
    (libtorch / "lib/libtorch.so").write_bytes(library())
    binds = {"/opt/code/flodl_modules": REPO / "flodl_modules", "/opt/libtorch": libtorch}
    with make_bed(2, binds=binds) as bed:
        origin, host = bed.hosts
        origin.write("/srv/run/tree/main.c", MAIN)
        origin.write("/srv/run/tree/.fdl-run.yml", MANIFEST)
        origin.run(ORIGIN)
        for name, options in (("rsync key", 'restrict,command="rrsync -ro /srv/run" '), ("git", "")):
            key = host.run(f"ssh-keygen -qt ed25519 -N '' -f '{name}'; cat '{name}.pub'", user="op").stdout
            origin.run("cat >>.ssh/authorized_keys", user="op", input=options + key)
        host.write("/etc/ssh/ssh_known_hosts", bed.known_hosts.read_text())
        host.hide("/usr/lib/python3/dist-packages/yaml")
        host.run(
            "mkdir -p .flodl/libtorch/precompiled && cd .flodl/libtorch"
            " && cp -r /opt/libtorch precompiled/cpu && echo precompiled/cpu >.active",
            user="op",
        )
        host.run("install -D /usr/bin/rsync /srv/debs/rsync/usr/bin/rsync")
        host.write("/srv/debs/asks/usr/bin/asks", "", 0o755)
        host.write(
            "/srv/debs/asks/DEBIAN/postinst", "#!/bin/sh\nread a; read b </dev/tty; sleep 600\n", 0o755
        )
        host.write("/srv/debs/cargo/usr/bin/cargo", "", 0o755)
        for header in ("cuda_runtime.h", "crt/host_config.h", "cublas_v2.h", "cusolverDn.h", "cusparse.h"):
            host.write(f"/srv/debs/cuda-toolkit-12-8/usr/local/cuda/include/{header}", "")
        host.write("/srv/debs/libnccl-dev/usr/include/nccl.h", "")
        host.run(PUBLISH)
        yield bed


@pytest.fixture
def project(bed, tmp_path):
    project = Project(tmp_path, None, bed)
    project.env["ANSIBLE_CONFIG"] = str(REPO / "ansible.cfg")
    return project


def play(project, tasks):
    path = project.folder / "play.yml"
    path.write_text(yaml.safe_dump([{"hosts": "h2", "gather_facts": False, "tasks": tasks}]))
    return path


def role(name, **variables):
    return {"ansible.builtin.include_role": {"name": f"flodl.cluster.{name}"}, "vars": variables}


def ensure(host, needs, *, stall=20, user="root"):
    code = CALL.replace("NEEDS", needs).replace("STALL", str(stall))
    return json.loads(host.run("python3 -B -", input=code, user=user, timeout=180).stdout)


def test_a_deploy_installs_rsync_and_builds_a_published_run_across_a_dropped_connection(bed, project):
    host = bed["h2"]
    host.hide("/usr/bin/rsync")
    recipe = {
        "source": {"from": "rsync://op@h1:/tree"},
        "ssh": {"target": "h1", "identity_file": "~/rsync key"},
    }
    deploy = {"ssh_config": str(bed.ssh_config), "user": "op", "hosts": {"h2": {"ssh": "root@h2"}}}
    cluster = {
        "controller": {"host": "h1", "path": "/srv"},
        "workers": [],
        "env": {"API_KEY": "hunter2", "N": "7"},
    }
    cluster["controller"]["join"] = {"discovery": True, "min_rank_start": 1, "open_admission": True}
    recipe["source"]["build"] = "false"
    project.file.write_text(yaml.safe_dump({"cluster": cluster, "join": recipe, "deploy": deploy}))
    result = {"ansible.builtin.debug": {"msg": "RESULT {{ flodl_source_result.build | to_json }} END"}}
    again = [{"flodl.cluster.packages": {}}, {"flodl.cluster.source": {}}]
    tasks = [
        role("packages"),
        role("source"),
        result,
        *again,
        {"flodl.cluster.source": {}, "check_mode": True},
    ]

    with project.start("ansible-playbook", "-i", project.file, play(project, tasks)) as run:
        output = ""
        try:
            while not output.endswith(">> h2: at the gate\n"):
                output += (line := run.stdout.readline())
                assert line, output + run.stderr.read()
            until(lambda: host.run("pgrep -u root -f '^[^ ]*python3[.0-9]* -c '", check=False).stdout)
            host.run("kill -9 $(pgrep -P $(systemctl show -P MainPID ssh))")
        finally:
            host.run("touch /tmp/gate")
        output += run.stdout.read() + run.stderr.read()

    assert run.returncode == 0, output
    assert ">> h2: installed rsync" in output and "the connection dropped" in output
    assert " changed=2 " in output
    build = json.loads(output.partition("RESULT ")[2].partition(" END")[0])
    assert (build["args"], build["run"]) == (["7"], "abc")
    assert build["binary"].startswith("/home/op/.flodl/clusters/default/hosts/h2/source/")
    command = f"LD_LIBRARY_PATH=/opt/libtorch/lib {shlex.quote(build['binary'])}"
    assert host.run(command, user="op", check=False).returncode == 42
    assert host.run("find ~op/.flodl -not -user op").stdout == ""
    assert "hunter2" not in host.run("journalctl --no-pager").stdout


def test_the_roles_work_alone_and_without_root_name_the_command(bed, project):
    build = "cc main.c -L$LIBTORCH_PATH/lib -ltorch -o train"
    source = {
        "from": "git+ssh://op@h1/srv/run/tree#v1",
        "build": build,
        "bin": "train",
        "identity_file": "git",
    }
    tasks = [
        role("source"),
        role("source", **{f"flodl_source_{name}": value for name, value in source.items()}),
        role("packages", flodl_packages_programs=["git", "absent"]),
    ]
    login = [
        "-u",
        "op",
        "--ssh-common-args",
        f"-F {bed.ssh_config}",
        "-e",
        "ansible_python_interpreter=python3",
    ]

    done = project.run("ansible-playbook", "-i", "h2,", *login, play(project, tasks), expect=2)

    assert changes(done) == {"h2": 1}, done.output
    assert "have an admin run: sudo apt install absent" in " ".join(done.stdout.split())
    command = "LD_LIBRARY_PATH=/opt/libtorch/lib .flodl/source/run/train"
    assert bed["h2"].run(command, user="op", check=False).returncode == 42


def test_nothing_is_installed_unless_all_can_be_and_the_toolkit_follows_the_cards(bed):
    host = bed["h2"]
    host.hide("/usr/bin/cargo", "/usr/local/cuda*", "/usr/include/nccl.h", "/usr/include/cuda_runtime.h")
    assert "[package-unavailable]" in ensure(host, "Needs(['cargo', 'absent'])")
    assert "[bad-request]" in ensure(host, "Needs(['git-'])")
    gpu = {"FLODL_TESTING_GPU_JSON": '[{"arch": "sm_89"}]'}
    needs = f"needs_of_build(['cargo', 'git'], Path('/none'), 'auto', None, {gpu}, 20)"

    assert ensure(host, needs) == ["cargo", "cuda-toolkit-12-8", "libnccl-dev"]
    assert ensure(host, needs, user="op") == []


def test_neither_a_held_lock_nor_a_package_that_waits_for_ever_hangs_it(bed):
    host = bed["h2"]
    host.run("apt-get update")
    holder = shlex.quote(HOLD_LOCK + "; open('/tmp/held', 'w'); time.sleep(600)")
    host.run(f"systemd-run -q -u holder python3 -c {holder}; until [ -e /tmp/held ]; do sleep 0.05; done")
    said = ensure(host, "Needs(['asks'])", stall=2)
    assert "[packages-locked]" in said and "python3" in said
    host.run("systemctl stop holder")

    said = ensure(host, "Needs(['asks'])", stall=2)

    assert "[stalled]" in said and "Setting up asks" in said
    assert host.run("pgrep -xf 'sleep 600'", check=False).stdout == ""
    host.write("/var/lib/dpkg/info/asks.postinst", "#!/bin/sh\n", 0o755)
    host.hide("/usr/bin/cargo")
    assert ensure(host, "Needs(['cargo'])") == ["cargo"]  # although dpkg was interrupted
