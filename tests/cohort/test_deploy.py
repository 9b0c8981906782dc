"""The workload `torch` from the file to a trained model. The tests share one cluster, in this order.

h1 has the controller, the repository and the text, and h2 reaches it through a tunnel. Both train, and both
have the faults F14 and F15.
"""

import json
import re

import pytest
import yaml

from tests.bed.process import wait_until
from tests.deploy.project import REPO, Project
from tests.manual.pages import example, follow
from tests.probe.support import checked, told
from tests.teardown.snapshot import snapshot, undocumented

pytestmark = pytest.mark.hosts
HOSTS = ["h1", "h2"]
NAMES = {"gpu1": "h1", "gpu2": "h2", "nas": "h1"}  # for the manual's
ORIGIN = """set -e
mkdir text; cp /usr/share/common-licenses/GPL-3 text/gpl.txt
cp -r /mnt/example train; cd train
# The run lasts until the test lets it end, however fast this machine is.
sed -i 's|^        optimizer.step()|&\\n        while step == 25 and not Path("/mnt/runs/go").exists(): __import__("time").sleep(0.2)|' train.py
git init -q; git add .; git -c user.name=op -c user.email=op@example.org commit -qm one; git tag v1
"""  # noqa: E501
MISLEADING = """set -e
ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up
hosts=$(grep -vw "$(hostname)" /etc/hosts); printf '127.0.1.1 %s\\n%s\\n' "$(hostname)" "$hosts" > /etc/hosts
"""
SMALL = ["--width", "32", "--layers", "1", "--context", "32", "--save-every", "10"]


def write(project, steps=40, **deploy):
    window = {"min_rank_start": 1, "start": "manual"}
    ours = {
        "cluster": {"controller": {"host": "h1", "path": "/srv", "join": window}, "workers": []},
        "join": {"args": [*SMALL, "--steps", str(steps)]},
        "deploy": {
            "become": None,
            "ssh_config": str(project.bed.ssh_config),
            "requirements": ["safetensors>=0.4"],
            "env": {"OMP_NUM_THREADS": "1"},
            "hosts": {"h2": {"join": {"ssh": {"target": "h1", "user": "op"}}}},
            **deploy,
        },
    }
    project.file.write_text(yaml.safe_dump(example("torch.md", NAMES, ours)))


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory, torch_cache):
    with make_bed(2, binds={"/mnt/example": REPO / "examples/ddp"}, shared=["/mnt/runs"]) as bed:
        bed["h1"].run(ORIGIN, user="op")
        for name in HOSTS:
            bed[name].run(MISLEADING)
        project = Project(tmp_path_factory.mktemp("torch"), torch_cache, bed)
        write(project)
        project.bed = None  # the control side has no way out
        project.cli("fetch")
        project.bed = bed
        project.before = {name: snapshot(bed[name]) for name in HOSTS}
        yield project


def log(project, host):
    return project.bed[host].run(f"cat ~/.flodl/clusters/default/hosts/{host}/logs/join.log").stdout


def ranks(project):
    return [project.bed[host].run("pgrep -f 'train[.]py'").stdout for host in HOSTS]


def changed(verdict):
    return sorted(row["host"] for row in verdict["hosts"] if row["changed"])


def awaited(project, **fields):
    def reached():
        answer = project.bed["h1"].run("curl -s 127.0.0.1:1337/state.json", check=False).stdout
        return fields.items() <= json.loads(answer or "{}").items()

    wait_until(reached, str(fields))


def test_hosts_join_and_wait_for_the_operator(project):
    assert "run 1 is staging" in follow(project, "torch.md#deploy", NAMES)


def deep_probe(project, expect=0):
    return checked(project.json("probe", "--deep", "--skip-plan", "--timeout", "90", expect=expect))["hosts"]


def test_the_deep_probe_measures_idle_hosts_and_their_link_in_the_scripts_torch(project):
    for report in deep_probe(project):
        (device,), (link,) = report["deep"]["devices"], report["deep"]["all_reduces"]
        assert (device["type"], device["units"], link["hosts"], link["backend"]) == ("cpu", 1, HOSTS, "gloo")
        assert min(device["tflops"], device["memory_gbps"], link["gbps"]) > 0
    find = "pgrep -f 'def [t]ry_devices'"
    wait_until(lambda: all(one.run(find, check=False).returncode for one in project.bed.hosts), "no worker")


def test_the_operator_starts_the_run(project):
    project.bed["h1"].run("systemctl stop flodl-default-h1-join")  # h2 is admitted first, and is still rank 1
    awaited(project, joined_hosts=1)
    project.bed["h1"].run("systemctl start flodl-default-h1-join")
    awaited(project, joined_hosts=2)
    assert "is forming" in project.cli("start").stdout
    wait_until(lambda: "step 20 " in log(project, "h1"), "training")
    follow(project, "torch.md#watch", NAMES)


def test_f14_f15_ranks_use_the_interface_that_routes_to_their_peers(project):
    for host in project.bed.hosts:
        agents = "$(pgrep -f 'app[.]pyz' | sed 's/.*/-epid=&,/')"  # one holds the tunnel's near end
        listening = host.run(f"ss -Hltnp | grep -v -e ssh -e systemd -e :1337 {agents}").stdout
        assert set(re.findall(r"^LISTEN +\d+ +\d+ +(\S+):", listening, re.M)) == {host.address}
    members = {member["host"]: member["addr"] for member in project.json("status")["members"]}
    assert members == {host.name: host.address for host in project.bed.hosts}


def test_the_deep_probe_leaves_training_hosts_alone(project):
    before = ranks(project)
    for report in deep_probe(project, expect=1):
        assert report["deep"] is None and "a training job" in told(report, "deep-skipped")
    assert ranks(project) == before


def test_a_redeploy_with_new_settings_and_a_new_token_leaves_the_job_running(project):
    before = ranks(project)
    write(project, steps=50, max_tries=2)
    (token,) = project.home.glob("clusters/*/control/*/token")
    old_token = token.read_text()
    verdict = project.json("up", "--new-token")
    assert changed(verdict) == verdict["pending"] == HOSTS and token.read_text() != old_token
    assert all("keeps its version" in row["notes"][0] for row in verdict["hosts"])
    state = project.json("status")
    assert (state["phase"], state["epoch"], state["max_tries"], ranks(project)) == ("training", 1, 2, before)
    assert sorted(one["host"] for one in state["pending"]) == HOSTS


def test_the_run_outlives_a_host_and_keeps_its_arguments(project):
    first_loss = float(re.search(r"step 1 loss (\S+)", log(project, "h1"))[1])
    project.bed["h2"].kill()
    project.bed["h1"].run("touch /mnt/runs/go")
    awaited(project, phase="done", failures=0)
    assert "rank 0 of 1 starts at step 20" in log(project, "h1")
    assert float(re.search(r"step 40 loss (\S+)", log(project, "h1"))[1]) < 0.7 * first_loss
    assert "step 50 " not in log(project, "h1")
    project.bed["h1"].run("test -s /mnt/runs/model.safetensors")


def test_a_finished_run_survives_a_reboot_and_a_redeploy_that_changes_nothing(project):
    epoch = project.json("status")["epoch"]
    project.bed["h1"].reboot()
    project.bed["h2"].boot()
    awaited(project, joined_hosts=2)
    steps = {step for row in project.json("up")["hosts"] for step in row["steps"]}
    assert steps == {"remove what it no longer needs"}  # the version that the run had kept
    verdict = project.json("up")
    assert changed(verdict) == [] and "run 1 is done" in verdict["notes"][0]
    awaited(project, phase="done", epoch=epoch)
    assert {one["host"]: one["state"] for one in project.json("status")["members"]} == {
        "h1": "done",
        "h2": "waiting",
    }


def test_force_applies_what_an_earlier_run_left_pending_and_the_script_resumes(project):
    def logged(text):
        wait_until(lambda: text in log(project, "h1") + log(project, "h2"), text)

    project.bed["h1"].run("rm -f /mnt/runs/*")
    is_done = "is done" in project.json("up")["notes"][0]
    project.cli("start", *["--again"] * is_done)
    wait_until(lambda: project.bed["h1"].run("ls /mnt/runs").stdout, "a checkpoint")
    write(project, steps=60)
    assert project.json("up")["pending"] == HOSTS
    epoch = project.json("status")["epoch"]

    verdict = project.json("up", "--force")

    assert (changed(verdict), verdict["pending"]) == (HOSTS, [])
    awaited(project, phase="training", epoch=epoch + 1, failures=0, joined_ranks=2, pending=[])
    project.bed["h1"].run("touch /mnt/runs/go")
    logged("step 60 loss")
    logged("of 2 starts at step 20")
    awaited(project, phase="done")  # only then are the weights written, which the next test looks for


def test_a_purge_leaves_the_checkpoint_and_what_the_manual_lists(project):
    checkpoints = project.bed["h1"].run("ls /mnt/runs").stdout

    project.cli("down", "--purge")

    assert [undocumented(project.bed[name], project.before[name]) for name in HOSTS] == [[], []]
    assert "model.safetensors" in checkpoints and project.bed["h1"].run("ls /mnt/runs").stdout == checkpoints
