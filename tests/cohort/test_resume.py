"""The examples for Trainer and FSDP on three hosts that share no folder. The tests share one cluster.

h1 has rank 0, and h3 the controller.
"""

import json
import re

import pytest
import yaml

from tests.bed.process import wait_until
from tests.deploy.project import REPO, Project

pytestmark = [pytest.mark.hosts, pytest.mark.long]
HOSTS = ["h1", "h2", "h3"]
# It runs an example as it is, but holds a cohort of three amid its third save, however fast this machine is.
HELD = """
import os, runpy, sys, time

def hold(event, arguments):
    last = ("checkpoint-30/trainer_state.json", "step-30/.metadata.tmp")
    if event == "open" and str(arguments[0]).endswith(last) and os.environ["WORLD_SIZE"] == "3":
        print("held", flush=True)
        time.sleep(3600)

sys.addaudithook(hold)
runpy.run_path(f"/mnt/example/{sys.argv.pop(1)}.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory, torch_cache):
    with make_bed(3, binds={"/mnt/example": REPO / "examples/resume"}) as bed:
        for host in bed.hosts:
            host.run("mkdir -p /opt/train")
            host.write("/opt/train/held.py", HELD)
        project = Project(tmp_path_factory.mktemp("resume"), torch_cache, bed)
        write(project, "trainer")
        project.bed = None  # the control side has no way out
        project.cli("fetch")
        project.bed = bed
        yield project


def write(project, example):
    window = {"min_rank_start": 2, "target_ranks": 3}
    content = {
        "cluster": {"controller": {"host": "h3", "path": "/srv", "join": window}, "workers": []},
        "join": {"bin": "/opt/train/held.py", "args": [example]},
        "deploy": {
            "workload": "torch",
            "ssh_config": str(project.bed.ssh_config),
            "checkpoint_path": f"~/{example}",
            "requirements": ["transformers==5.27.1", "accelerate"],
            "env": {"OMP_NUM_THREADS": "1"},
            "hosts": {name: {} for name in HOSTS},
        },
    }
    project.file.write_text(yaml.safe_dump(content))


def state(project):
    return json.loads(project.bed["h3"].run("curl -s 127.0.0.1:1337/state.json").stdout)


def log(project, host):
    """Of its latest epoch."""
    text = project.bed[host].run(f"cat ~/.flodl/clusters/default/hosts/{host}/logs/join.log").stdout
    return re.split(r"Epoch \d+: host", text)[-1]


def losses(text):
    return [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", text)]


@pytest.mark.parametrize(("example", "series"), [("trainer", "checkpoint"), ("fsdp", "step")])
def test_it_loses_rank_0_amid_a_save_resumes_and_is_pulled_back(project, example, series):
    write(project, example)
    if "is done" in project.json("up")["notes"][0]:
        wait_until(lambda: state(project)["joined_hosts"] == 3, "all hosts")
        project.cli("start", "--again")
    copied = re.compile(f"A second host has .*{series}-20")
    wait_until(lambda: copied.search(text := log(project, "h1")) and "held\n" in text, "a copy", 400)
    before = losses(log(project, "h1"))

    project.bed["h1"].kill()

    wait_until(lambda: state(project)["phase"] in ("done", "failed"), "the end", 400)
    after = losses(log(project, "h2"))
    assert (state(project)["phase"], state(project)["failures"]) == ("done", 0), log(project, "h2")
    assert len(after) == 40 and after[0] == pytest.approx(before[20], rel=0.03)
    assert after[-1] < after[0] < 0.9 * before[0]
    print(example, "began at", before[0], "had", before[20], "resumed at", after[0], "ended at", after[-1])
    project.bed["h1"].boot()
    wait_until(lambda: state(project)["joined_hosts"] == 3, "h1")
    project.cli("pull", example)
    pulled = project.folder / example
    last = {file.name for file in pulled.glob(f"h[23]/checkpoints/{series}-60/*")}
    wanted = {"trainer": {"model.safetensors", "optimizer.pt", "rng_state_1.pth", "trainer_state.json"}}
    assert last >= wanted.get(example, {".metadata", "__0_0.distcp", "__1_0.distcp"})
    kept = {folder.name for folder in pulled.glob(f"h3/checkpoints/{series}-*")}
    assert {f"{series}-50", f"{series}-60"} <= kept and f"{series}-20" not in kept
