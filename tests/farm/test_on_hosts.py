"""A farm from floDl's wizard, and a launcher's listed workers. h1 is the controller of both."""

import json

import pytest
import yaml

from flodl_deploy.config import load_cluster
from flodl_deploy.probe.launch import judge_launch, script
from tests.bed.process import wait_until
from tests.deploy.project import REPO, Project, states
from tests.libtorch.archive import small_archive
from tests.probe.support import give_fdl, told

from .wizard import TOKEN, write_farm

pytestmark = pytest.mark.hosts
GPU = {"FLODL_TESTING_GPU_JSON": json.dumps([{"vendor": "amd", "arch": "gfx1100"}])}
TRAINER = '#include "agent.h"\nint main(void) { return run_agent("trained"); }\n'
STAND_INS = REPO / "tests/training"
SITE = ".flodl/clusters/default/hosts/h2"


@pytest.fixture(scope="module")
def bed(make_bed):
    with make_bed(2, shared=["/srv/checkout"]) as bed:
        yield bed


@pytest.fixture
def project(bed, tmp_path):
    project = Project(tmp_path / "project", None, bed)
    small_archive(tmp_path / "mirror")
    project.deploy = {
        "ssh_config": str(bed.ssh_config),
        "libtorch_mirror": str(tmp_path / "mirror"),
        "env": GPU,
    }
    return project


def test_a_farm_is_deployed_with_the_wizards_recipe_key_and_token(bed, project):
    controller, host, line = bed["h1"], bed["h2"], write_farm(project.folder, "h1")
    tree = {"train.c": TRAINER, ".fdl-run.yml": "build: cc train.c -o train\nbin: train\n"}
    for name, text in {**tree, "agent.h": (STAND_INS / "program/agent.h").read_text()}.items():
        controller.write(f"/home/op/.flodl/run/tree/{name}", text)
    controller.write("/opt/launcher.py", (STAND_INS / "launcher.py").read_text())
    controller.run(f"systemd-run --unit launcher python3 /opt/launcher.py 1337 {TOKEN}")
    controller.run("until ss -ltn | grep -q :1337; do sleep .1; done")
    controller.run("mkdir -p .ssh; cat >.ssh/authorized_keys", user="op", input=line)
    recipe = {"libtorch": "cpu", "source": {"build": "true"}}  # or the host would need ROCm and cargo
    ours = {"join": recipe, "deploy": {**project.deploy, "hosts": {"h2": {"user": "op"}}}}
    (project.folder / "fdl.deploy.yml").write_text(yaml.safe_dump(ours))
    key = (project.folder / ".fdl/farm/keys/flodl-join").read_text()

    done = project.cli("up", "--env", "farm", "--json", "-vvvv")

    assert states(json.loads(done.stdout)) == {"h2": "joined"}
    assert host.run(f"cat {SITE}/ssh/farm {SITE}/current/token", user="op").stdout.strip() == key + TOKEN
    assert key.splitlines()[3] not in done.output + host.run("journalctl").stdout
    assert [row["changed"] for row in project.json("@farm", "up")["hosts"]] == [False]
    assert project.json("start", "--env", "farm")["joined_ranks"] == 1
    wait_until(lambda: controller.run("systemctl is-active launcher", check=False).returncode, "the run", 120)
    assert states(project.json("down", "--purge", env={"FDL_ENV": "farm"})) == {"h2": "purged"}
    assert host.run("grep -rl 'PRIVATE KEY' .", user="op", check=False).stdout == ""
    assert controller.run("cat .ssh/authorized_keys", user="op").stdout == line


def write_worker(project, name="h2", **settings):
    worker = {"host": name, "local_devices": [0], "nccl_socket_ifname": "eth0", "path": "/srv/checkout"}
    cluster = {"controller": {"host": "h1", "path": "/srv/checkout"}, "workers": [worker | settings]}
    project.file.write_text(yaml.safe_dump({"cluster": cluster, "deploy": project.deploy}))


def test_a_worker_is_ready_only_if_the_launchers_user_can_log_in(bed, project):
    with bed.ssh_config.open() as config:
        (project.folder / "ssh_config").write_text(f"Host h1\n  User op\nHost *\n{config.read()}")
    project.deploy["ssh_config"] = str(project.folder / "ssh_config")
    write_worker(project, arch="precompiled/cpu")
    bed["h1"].write("/root/.ssh/id_ed25519", bed.key.read_text(), 0o600)  # root could, but op launches

    codes, said = project.refused()

    assert codes == {"h2": ["launcher-login-failed"]} and "op on h1" in said
    bed["h1"].run("umask 077; mkdir -p .ssh; cat >.ssh/id_ed25519", user="op", input=bed.key.read_text())
    assert states(project.json("up")) == {"h2": "ready"}
    assert (
        bed["h1"].run("ls -A /srv/checkout; ls .ssh/known_hosts", user="op", check=False).stdout
        == "libtorch\n"
    )


@pytest.mark.parametrize(("controller", "user"), [("localhost", "root"), ("h1", "op")])
def test_the_controller_may_be_this_machine_or_a_host_with_a_user_of_its_own(bed, project, controller, user):
    write_worker(project, ssh={"port": 1})
    content = yaml.safe_load(project.file.read_text())
    content["cluster"]["controller"] = {"host": controller, "path": str(project.folder)}
    content["deploy"]["hosts"] = {"h1": {"user": "op"}, "h2": {"ssh": {"port": 22}}}
    project.file.write_text(yaml.safe_dump(content))

    (report,) = project.json("probe", "--limit", "h2", expect=1)["hosts"]

    said = told(report, "launcher-login-failed")
    assert f"{user} on {controller}" in said and "port 1: Connection refused" in said


def test_each_thing_that_the_launcher_needs_is_checked(bed, project):
    def check(name="h2", **settings):
        write_worker(project, name, **{"ssh": {"identity_file": "~/launch key"}, **settings})
        cluster = load_cluster(project.file)
        done = bed["h1"].run("sh -s", input=script(cluster, cluster.hosts[0], "op"))
        found = judge_launch(cluster, cluster.hosts[0], done.stdout, done.stderr)
        return [(finding.code, finding.severity) for finding in found]

    bed["h1"].run("umask 077; cat >'launch key'", user="op", input=bed.key.read_text())
    own = "/srv/it's $(mine)"
    assert check() == check(tunnel=True) == check("h1", ssh={"port": 1}) == []
    assert check(ssh={"user": "nobody-here"}) == [("launcher-login-failed", "error")]
    assert check(path=own) == [("project-missing", "error")]
    bed["h2"].write(f"{own}/libtorch/.active", "")
    assert check(path=own) == [("nothing-to-launch", "error")]
    give_fdl(bed["h2"], own)
    assert check(path=own) == [("checkout-not-shared", "warning")]
    assert check(path="/srv") == [("nothing-to-launch", "error")]
    bed["h2"].write("/etc/ssh/sshd_config.d/closed.conf", "AllowTcpForwarding no\n")
    bed["h2"].run("systemctl restart ssh")
    assert (check(), check(tunnel=True)) == ([], [("launcher-login-failed", "error")])
