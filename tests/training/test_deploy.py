"""floDl's workload from the file to joined. The tests share one cluster.

h1 builds with CMake under sudo, and h2 with cargo as a user without it. h3 has the data, the repository
and the launcher, which listens on loopback alone. h4 is a listed worker.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from flodl_modules.module_utils.system.programs import HEADERS
from tests.bed.process import wait_until
from tests.deploy.project import Project, changes, processes, states
from tests.libtorch.archive import real_archive, small_archive
from tests.manual.pages import example, follow
from tests.probe.support import give_fdl, give_launcher
from tests.teardown.snapshot import snapshot, undocumented

pytestmark = pytest.mark.hosts
HERE = Path(__file__).parent
TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"
NAMES = {"gpu1": "h1", "gpu2": "h2", "ctl": "h3", "nas": "h3"}  # for the manual's
CMAKE = {"build": "cmake -B build && cmake --build build", "bin": "build/train"}
ORIGIN = """set -e
mkdir data; echo sample > data/a
cp -r /mnt/tests/program train; cd train; git init -q; git add .
git config user.name op; git config user.email op@example.org
git commit -qm one; git tag v1
echo 4 > value; git commit -qam two; git tag v2
"""


def write(project, tag="v1", token=TOKEN, **deploy):
    worker = {
        "host": "h4",
        "local_devices": [0],
        "nccl_socket_ifname": "eth0",
        "path": "/srv",
        "arch": "precompiled/cpu",
    }
    window = {"token": token, **dict.fromkeys(["discovery", "min_rank_start", "tunnel_only"])}
    ours = {
        "cluster": {
            "controller": {"join": window},
            "workers": [worker],
            "env": {"FLODL_TESTING_GPU_JSON": json.dumps([{"vendor": "amd", "arch": "gfx1100"}])},
        },
        "join": {"libtorch": "cpu"},
        "deploy": {
            "become": None,
            "ssh_config": str(project.bed.ssh_config),
            "libtorch_mirror": "http://127.0.0.1:8080",
            "hosts": {
                "h1": {"user": "op", "join": {"source": CMAKE}},
                "h2": {"ssh": {"user": "op"}, "join": {"data_path": "~/data"}},
            },
            **deploy,
        },
    }
    project.file.write_text(yaml.safe_dump(example("train.md", {**NAMES, "v1": tag}, ours)))


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory):
    mirror = tmp_path_factory.mktemp("mirror")
    real_archive(mirror)
    small_archive(mirror, "rocm7.0")
    rust = subprocess.run(
        ["rustc", "--print", "sysroot"], capture_output=True, text=True, check=True
    ).stdout.strip()
    tests = shutil.copytree(HERE, tmp_path_factory.mktemp("sources") / "tests")
    with make_bed(4, binds={"/mnt/tests": tests, "/opt/rust": rust}) as bed:
        bed["h2"].run("ln -s /opt/rust/bin/cargo /opt/rust/bin/rustc /usr/local/bin")
        bed["h3"].run(ORIGIN, user="op")
        project = Project(tmp_path_factory.mktemp("training"), None, bed)
        bed["h4"].write("/srv/libtorch/builds/mine/lib/libtorch.so", "the user's own")
        give_launcher(bed, "h3")
        give_fdl(bed["h4"], "/srv")
        project.before = {host.name: snapshot(host) for host in bed.hosts}
        project.requests = mirror / "requests"
        serve = [
            sys.executable,
            "-m",
            "http.server",
            "8080",
            "--bind",
            "127.0.0.1",
            "--directory",
            str(mirror),
        ]
        with project.requests.open("w") as log, subprocess.Popen(bed.command(serve), stderr=log) as server:
            try:
                yield project
            finally:
                server.kill()


def launch(project, token=TOKEN):
    start = f"systemd-run --unit launcher python3 /mnt/tests/launcher.py 1337 {token}"
    project.bed["h3"].run(
        f"systemctl stop launcher; {start}; until ss -ltn | grep -q :1337; do sleep .1; done"
    )


def members(project):
    state = project.bed["h3"].run("curl -s http://127.0.0.1:1337/seen.json")
    return {member["host"]: member for member in json.loads(state.stdout)["members"]}


def results(project):
    return {host: member["result"] for host, member in members(project).items()}


def test_one_deploy_installs_mounts_builds_and_joins_through_a_tunnel(project):
    write(project)
    launch(project)

    run = project.playbook("-vvv", "--diff")

    assert all(f"{line}\n" in run.stdout for line in ("h1: joined", "h2: joined", "h4: ready"))
    assert results(project) == {"h1": "c++:9", "h2": "rust:9"}
    hello = members(project)["h1"]
    assert hello.pop("controller_port") != 1337
    assert hello == {
        "host": "h1",
        "controller_host": "127.0.0.1",
        "libtorch": "precompiled/cpu",
        "local_devices": [0],
        "data_path": "/flodl/data",
        "model_sig_hex": "7".zfill(64),
        "result": "c++:9",
    }
    assert (
        project.requests.read_text().count('"GET /') == 2
    )  # one for its size, one for its bytes, for three hosts
    assert TOKEN not in run.output


def test_the_manuals_commands_find_it_joined(project):
    follow(project, "train.md#deploy", {**NAMES, "2 hosts": "3 hosts", "changed": "no change"})


def test_the_data_is_read_only_and_the_launchers_port_otherwise_closed(project):
    host = project.bed["h1"]
    assert host.run("cat /flodl/data/a", user="op").stdout == "sample\n"
    assert "Read-only file system" in host.run("touch /flodl/data/b", user="op", check=False).stderr
    assert "refused" in host.run("echo > /dev/tcp/h3/1337", check=False).stderr


def test_a_listed_worker_gets_its_libtorch_and_no_agent(project):
    assert project.bed["h4"].run("ls /srv/libtorch/precompiled/cpu/lib/libtorch.so")
    assert processes(project.bed["h4"]) == []


def test_a_second_run_changes_and_restarts_nothing(project):
    before = [processes(host) for host in project.bed.hosts]
    assert changes(project.playbook()) == dict.fromkeys(["h1", "h2", "h4"], 0)
    assert [processes(host) for host in project.bed.hosts] == before


def test_a_new_tag_rebuilds_and_leaves_the_running_job_alone(project):
    before = members(project)
    write(project, "v2")

    verdict = project.json("up", "--limit", "h1,h2")

    assert states(verdict) == {"h1": "joined", "h2": "joined"}
    assert all("keeps its present run" in row["notes"][0] for row in verdict["hosts"])
    assert members(project) == before
    launch(project)
    wait_until(lambda: results(project) == {"h1": "c++:16", "h2": "rust:16"}, "the new builds to join", 90)


def test_a_new_token_is_pending_until_force_applies_it(project):
    before, token = members(project), TOKEN[::-1]
    write(project, "v2", token)

    assert project.json("up", "--limit", "h1")["pending"] == ["h1"]

    status = project.json("status")
    h1, h2 = status["hosts"]
    assert members(project) == before and len(status["launcher"]["members"]) == 2
    assert [one["host"] for one in status["pending"]] == ["h1"]
    assert (h1["state"], h2["state"], h2["staged"]) == ("joined", "joined", None)
    assert h1["staged"] not in (None, h1["running"])

    done = project.cli("up", "--json", "--limit", "h1", "--force", expect=1)

    # The open window still lists the agent that was stopped. The new version is not at fault, so it stays.
    assert "[window-spoiled]" in done.stderr and "[already-joined]" in done.stderr
    assert json.loads(done.stdout)["restored"] == [] and members(project) == before
    launch(project)  # with the old token

    done = project.cli("up", "--json", "--limit", "h1", expect=1)

    assert "[not-admitted]" in done.stderr and json.loads(done.stdout)["restored"] == ["h1"]
    assert members(project)["h1"] != before["h1"]
    write(project, "v2")
    (row,) = project.json("up", "--limit", "h1")["hosts"]
    assert (row["state"], row["steps"]) == ("joined", ["remove what it no longer needs"])


@pytest.mark.parametrize(
    ("build", "finding", "restored"),
    [
        ("printf '#!/bin/sh\\nexit 7\\n' > crash; chmod +x crash", "binary-failed", ["h1"]),
        ("false", "build-failed", []),
    ],
    ids=["it crashes at its start", "it does not build"],
)
def test_a_bad_version_leaves_the_old_build_and_its_libtorch_active(project, build, finding, restored):
    write(project, "v2")
    launch(project)
    project.cli("up", "--limit", "h1")
    host, settings = project.bed["h1"], project.file.read_text()
    for header in HEADERS["amd"]:
        host.write(f"/opt/rocm/include/{header}", "")
    content = yaml.safe_load(settings)
    content["deploy"]["hosts"]["h1"]["join"] = {
        "source": {"build": build, "bin": "crash"},
        "libtorch": "rocm7.0",
    }
    project.file.write_text(yaml.safe_dump(content))

    done = project.cli("up", "--json", "--limit", "h1", "--force", expect=1)

    project.file.write_text(settings)
    assert f"[{finding}]" in done.stderr and "rolled-back" in done.stdout
    assert json.loads(done.stdout)["restored"] == restored
    assert host.run("cat .flodl/libtorch/.active", user="op").stdout == "precompiled/cpu\n"
    host.run("rm -r /opt/rocm")
    launch(project)
    wait_until(lambda: results(project).get("h1") == "c++:16", "the old build to join again", 90)
    assert members(project)["h1"]["libtorch"] == "precompiled/cpu"
    project.bed["h3"].run("systemctl stop launcher")  # its window would refuse a restarted agent
    assert project.json("up", "--limit", "h1", "--force")["pending"] == []
    launch(project)


def test_a_reboot_rejoins(project):
    wait_until(lambda: len(members(project)) == 2, "both hosts to be admitted", 120)
    before = members(project)
    for name in ("h1", "h2"):
        project.bed[name].kill()
        project.bed[name].boot()
    launch(project)  # the old window would refuse their names

    wait_until(
        lambda: all(members(project).get(name, old) != old for name, old in before.items()), "both hosts", 120
    )

    assert project.bed["h2"].run("cat ~/data/a", user="op").stdout == "sample\n"


def test_f17_f26_an_agent_killed_again_and_again_rejoins_with_one_tunnel(project):
    before, unit = members(project)["h1"], "flodl-default-h1-join"
    for _ in range(6):
        project.bed["h1"].run(
            f"until systemctl -q is-active {unit}; do sleep .1; done; systemctl kill -s KILL {unit}; sleep .2"
        )
    launch(project)

    wait_until(lambda: members(project).get("h1", before) != before, "h1 to join again", 60)

    assert project.bed["h1"].run("pgrep -fc '^ssh .*ExitOnForward'").stdout == "1\n"


def test_an_open_window_that_turns_the_host_away_is_red(project):
    launch(project, TOKEN[::-1])
    codes, said = project.refused("--limit", "h1")
    assert codes == {"h1": ["not-admitted"]}
    assert "dialing as h1" in said


def test_without_a_launcher_the_verdict_is_dialing_and_down_ends_the_tunnel_too(project):
    project.bed["h3"].run("systemctl stop launcher")

    (row,) = project.json("up", "--limit", "h1")["hosts"]
    project.cli("down")

    assert (row["state"], row["changed"]) == ("dialing", False)
    assert "No launcher answers" in row["notes"][0]
    assert project.bed["h1"].run("pgrep -fa 'app[.]pyz|[E]xitOnForward'", check=False).stdout == ""
    assert [host.run("findmnt -t fuse.sshfs", check=False).stdout for host in project.bed.hosts] == [""] * 4


def test_a_purge_goes_by_the_record_and_leaves_what_the_manual_lists_and_the_users_own(project):
    h1, h2, h3, _ = project.bed.hosts
    run = "/home/op/.flodl/clusters/default/hosts/h1/source/run"
    h1.run(f"echo trained > {run}/model.bin; echo tuned >> {run}/value", user="op")
    h2.run("mkdir /mnt/mine; touch /mnt/mine/a; mount --bind /mnt/mine /home/op/data")
    content = yaml.safe_load(project.file.read_text())
    content["join"] = {"controller": "h3", "bin": "/bin/true"}  # no far end, mount, source or libtorch
    content["deploy"]["hosts"] = {"h1": {"user": "op"}, "h2": {"ssh": {"user": "op"}}}
    project.file.write_text(yaml.safe_dump(content))

    verdict = project.json("down", "--purge")

    assert states(verdict) == dict.fromkeys(["h1", "h2", "h4"], "purged")
    assert verdict["hosts"][0]["notes"] == [
        f"{run} stays: it holds what your program wrote",
        f"{Path(run).parents[1]}/logs stays: it holds the logs of your training runs",
    ]
    assert h1.run(f"ls -A {run}; tail -qn1 {run}/*").stdout == "model.bin\nvalue\ntrained\ntuned\n"
    assert h2.run("ls /home/op/data").stdout == "a\n"
    assert h3.run("cat .ssh/authorized_keys data/a", user="op").stdout == "sample\n"
    for host in project.bed.hosts:
        own = ["/mnt/mine", "/home/op/data"] if host is h2 else []
        assert undocumented(host, project.before[host.name], own) == []
    assert not any(row["changed"] for row in project.json("down", "--purge")["hosts"])
