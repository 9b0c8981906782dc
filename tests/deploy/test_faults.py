"""One cluster, deployed with sudo and a password, meets one fault after another and gets over each.

h1 runs the first stage, h2 the second from a checkpoint of its own, h3 only the controller.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.bed.process import wait_until
from tests.drift.support import assert_clean, assert_steps, foreseen_and_done

from .project import Project, changes, node, our_files, processes, states

pytestmark = pytest.mark.hosts
HOME = """/srv/l'été "{{ 6 * 7 }}" $(id) $HOME %h"""
TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"
JOINED = dict.fromkeys(["h1", "h2", "h3"], "joined")


@pytest.fixture(scope="module")
def cluster(make_bed, cache, tiny, tmp_path_factory):
    with make_bed(3, binds={"/mnt/tiny": tiny}) as bed:
        project = Project(tmp_path_factory.mktemp("faults"), cache, bed)
        for host in bed.hosts:
            host.grant_sudo("op", "open sesame")
            host.run("useradd --create-home svc")
        bed["h2"].run("cp -r /mnt/tiny /srv/checkpoint && chmod -R a+rX /srv/checkpoint")
        (project.folder / "password").write_text("open sesame")
        project.env.update(ANSIBLE_BECOME_PASSWORD_FILE=str(project.folder / "password"), LAB_TOKEN=TOKEN)
        yield project


@pytest.fixture
def project(cluster, tiny):
    cluster.write(
        tiny,
        [node("h1", user="op", ckpt_dir="/srv/weights"), node("h2", user="op", ckpt_dir="/srv/checkpoint")],
        controller={"host": "h3", "ssh": "op@h3"},
        become=True,
        user="svc",
        hosts={name: {"home": HOME} for name in JOINED},
        token_env="LAB_TOKEN",
    )
    return cluster


def state_of(host):
    return shlex.quote(f"{HOME}/clusters/default/hosts/{host}")


def test_a_wrong_sudo_password_is_named(project):
    del project.env["ANSIBLE_BECOME_PASSWORD_FILE"]
    codes, _ = project.refused("-K", "--limit", "h1", input="guess\n")
    project.env["ANSIBLE_BECOME_PASSWORD_FILE"] = str(project.folder / "password")

    assert codes == {"h1": ["sudo-failed"]}


def test_a_port_in_use_is_named(project):
    project.bed["h1"].run("systemd-run --unit squatter python3 -m http.server 9100")
    wait_until(lambda: ":9100" in project.bed["h1"].run("ss -ltn").stdout, "the squatter")
    codes, said = project.refused()
    project.bed["h1"].run("systemctl stop squatter")

    assert codes == {"h1": ["port-in-use"]}
    assert "9100" in said
    assert our_files(project.bed["h2"]) == []


def test_a_full_disk_is_found_at_plan_time(project):
    project.bed["h1"].run("mount -t tmpfs -o size=300m,mode=755 small /srv")
    done = project.cli("plan", expect=1)
    project.bed["h1"].run("umount /srv")

    assert "h1 needs 1.5" in done.stderr
    assert "[disk-full]" in done.stderr


def test_ctrl_c_leaves_nothing_half_installed(project):
    scratch = project.folder / "scratch"
    scratch.mkdir()
    deploy = project.start("fdl-deploy", "up", env={"TMPDIR": str(scratch)})
    next(line for line in deploy.stderr if "h1: sending wheels" in line)
    artifacts = []
    for folder, _, names in os.walk(scratch):
        for file in (Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):  # the run renames and removes some
                artifacts += [file.read_bytes()] if file.is_file() and not file.is_symlink() else []
    received = f"du -sm {state_of('h1')}/incoming | cut -f1"
    wait_until(lambda: int(project.bed["h1"].run(received).stdout or 0) > 20, "part of the wheels")
    os.killpg(deploy.pid, signal.SIGINT)
    said = deploy.communicate(timeout=120)[1]

    assert deploy.returncode == 130
    assert any(b"PLAY" in data for data in artifacts)
    assert not any(TOKEN.encode() in data for data in artifacts)
    assert list(scratch.glob("fdl-deploy*")) == []
    assert "Traceback" not in said
    playbook = ["pgrep", "-f", f"ansible-playbook.*{project.file}"]
    wait_until(lambda: subprocess.run(playbook, check=False).returncode == 1, "its workers to end")
    assert project.bed["h1"].run(f"ls {state_of('h1')}").stdout == "incoming\n"


def test_a_dead_host_fails_the_deploy_once_the_others_are_prepared(project):
    project.bed["h2"].cut()
    codes, said = project.refused()
    project.bed["h2"].heal()

    assert codes == {"h2": ["unreachable"]}
    assert "Cannot reach h2" in said
    assert "--limit 'all,!h2'" in said
    assert project.bed["h1"].run(f"ls -d {state_of('h1')}/envs/*/lib/*/site-packages/torch")
    assert project.bed["h1"].run("pgrep -f 'app[.]pyz'", check=False).stdout == ""


def test_a_limit_joins_its_hosts_and_leaves_the_others_alone(project):
    verdict = project.json("up", "--limit", "flodl_controller,h1")

    assert states(verdict) == {"h1": "joined", "h3": "joined"}
    assert not verdict["serving"]
    assert "waits for h2" in verdict["notes"][0]
    assert processes(project.bed["h2"]) == []


def test_a_wrong_token_is_refused(project):
    codes, said = project.refused("--limit", "h2", env={"LAB_TOKEN": TOKEN[::-1]})

    assert codes == {"h2": ["wrong-token"] * 2}
    assert TOKEN not in said
    assert TOKEN[::-1] not in said


def test_the_next_run_converges_as_the_service_user_with_paths_as_typed(project):
    listing = "cd /srv/checkpoint; find . -printf '%p %s %T@ %u\\n' | sort"
    before = project.bed["h2"].run(listing).stdout
    del project.env["ANSIBLE_BECOME_PASSWORD_FILE"]

    verdict = project.json("up", "-K", input="open sesame\n")

    project.env["ANSIBLE_BECOME_PASSWORD_FILE"] = str(project.folder / "password")
    assert (states(verdict), verdict["serving"]) == (JOINED, True)
    assert project.bed["h2"].run(listing).stdout == before
    host = project.bed["h1"]
    assert set(host.run(f"ps -o user= -p {','.join(processes(host))}").stdout.split()) == {"svc"}
    assert host.run(f"find {shlex.quote(HOME)} /srv/weights ! -user svc").stdout == ""
    assert "torch" not in project.bed["h3"].run(f"ls {state_of('h3')}/current/env/lib/*/site-packages").stdout
    assert changes(project.playbook()) == dict.fromkeys(JOINED, 0)


def test_a_stage_that_dies_while_loading_shows_its_log_and_lost_files_are_replaced(project):
    host = project.bed["h1"]
    until_dialing = project.folder / "dialing.ini"
    until_dialing.write_text("[all:vars]\nflodl_until=dialing\n")
    library = f"{state_of('h1')}/current/env/lib/*/site-packages/torch/lib/libtorch_cpu.so"
    damage = 'touch -r "$f" /tmp/was; printf xxxxxxxx 1<>"$f"; touch -r /tmp/was "$f"'  # unseen by the survey
    host.run(f"for f in {library}; do {damage}; done; systemctl stop 'flodl-*'")

    codes, said = project.refused("-i", until_dialing, expect=None)

    assert list(codes) == ["h1"]
    assert "[torch-broken]" in said
    assert "agent: starting node-9100" in said
    host.run("find /srv/weights -name layer-1.safetensors -delete")
    host.run(f"truncate -s 1M {library}")
    done = project.cli("up", "--json")
    assert states(json.loads(done.stdout)) == JOINED
    assert "sending 1 weight file" in done.stderr


def test_check_reports_drift_and_up_repairs_just_that(project):
    h1, h2, h3 = project.bed.hosts
    h1.run("find /srv/weights -name layer-1.safetensors -exec truncate -s 100 {} +")
    h2.run("systemctl disable --now flodl-default-h2-node-9100")
    h3.run(f"rm {state_of('h3')}/current/env/lib/*/site-packages/uvicorn/workers.py")
    untouched = processes(h1), processes(h3)

    checked, _ = foreseen_and_done(project)

    assert_steps(checked, "h1", "send 1 weight file to node-9100 (lost or damaged: layer-1.safetensors)")
    assert_steps(checked, "h2", "the unit of node-9100: it is disabled", "start node-9100")
    assert_steps(checked, "h3", "uvicorn/workers.py is missing")
    assert (processes(h1), processes(h3)) == untouched
    assert_clean(project)


def test_another_checkpoint_in_ckpt_dir_is_refused_and_the_cluster_keeps_serving(project):
    project.bed["h2"].run(
        "f=$(ls /srv/checkpoint/*.safetensors | tail -1); printf x | dd of=$f bs=1 seek=9000 conv=notrunc"
    )

    codes, _ = project.refused(expect=2)

    assert codes == {"h2": ["other-checkpoint"]}
    assert project.is_serving()
