"""A host is baked, sealed and saved, and three clones of it train. The tests share them, in this order.

h4 has the controller, the repository and the text. h1 is the builder, and then a clone like h2 and h3.
"""

import json
import re

import pytest
import yaml

from tests.cohort.test_deploy import ORIGIN, SMALL
from tests.deploy.project import REPO, Project
from tests.manual.pages import example, follow

from .support import INPUTS, TOKEN, await_line, eventually, journal, secrets_on

pytestmark = pytest.mark.hosts
NAMES = {"builder": "h1", "ctl": "h4", "nas": "h4"}  # for the manual's


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory, torch_cache):
    with make_bed(5, binds={"/mnt/example": REPO / "examples/ddp"}, shared=["/mnt/runs"]) as bed:
        project = Project(tmp_path_factory.mktemp("clones"), torch_cache)
        ours = {
            "join": {"args": [*SMALL, "--steps", "50"]},
            "deploy": {
                "become": None,
                "ssh_config": str(bed.ssh_config),
                "requirements": ["safetensors>=0.4"],
                "env": {"OMP_NUM_THREADS": "1"},
                "image": {"variants": ["cpu"]},
            },
        }
        project.file.write_text(yaml.safe_dump(example("image.md", NAMES, ours)))
        (project.folder / "token").write_text(TOKEN)
        project.cli("fetch")  # the control side has no way out
        project.bed = bed
        bed["h4"].run(ORIGIN, user="op")
        yield project


@pytest.fixture(scope="module")
def disk(project):
    """The builder fetches with a key of its own, and there is no controller yet."""
    builder, server = project.bed["h1"], project.bed["h4"]
    made = "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519; cat .ssh/id_ed25519.pub"
    public = builder.run(f"mkdir .ssh; {made}", user="op").stdout
    server.run("mkdir .ssh; cat > .ssh/authorized_keys", user="op", input=public)
    builder.run(f"logger {TOKEN}; journalctl --sync")

    follow(project, "image.md#bake-and-seal", NAMES)

    return builder.save()


@pytest.fixture(scope="module")
def clones(project, disk):
    """They boot before their controller is deployed, and no playbook ever runs on them."""
    follow(project, "image.md#authorize-the-clones", NAMES)
    key = (project.folder / "keys/data_key").read_text()
    project.inputs = {f"{INPUTS}/data_key": key, f"{INPUTS}/token": TOKEN}
    for host in project.bed.hosts[:3]:
        host.clone(disk, project.inputs)
    assert follow(project, "image.md#start-the-controller", NAMES).count(" joined  ") == 1
    return {await_line(host, r"this is (\S+),")[1]: host for host in project.bed.hosts[:3]}


def state(project):
    return json.loads(project.bed["h4"].run("curl -s h4:1337/state.json").stdout)


def test_the_saved_disk_has_no_token_and_no_private_key(disk):
    assert secrets_on(disk, TOKEN) == []
    assert list(disk.folder.glob("var/log/journal/*")) == []


def test_three_clones_join_under_distinct_names_and_train(project, clones):
    eventually(lambda: state(project)["phase"] == "training", "the cohort to form", clones.values())
    assert len(clones) == 3
    follow(project, "image.md#boot-clones")
    assert {seat["host"] for seat in state(project)["cohort"]} == set(clones)
    await_line(clones[state(project)["cohort"][0]["host"]], "step 20 loss")


def test_a_deployed_host_is_never_sealed(project, clones):
    (row,) = project.json("image", "-i", "h5,", "--limit", "h4", "--seal", expect=2)["hosts"]
    assert [finding["code"] for finding in row["findings"]] == ["builder-in-use"]


def test_f25_a_clone_with_a_taken_name_is_reported_and_never_replaces_the_first(project, disk, clones):
    before, twin = state(project), project.bed["h5"]
    name = before["cohort"][0]["host"]

    twin.clone(disk, {**project.inputs, f"{INPUTS}/name": name})

    await_line(twin, "duplicate-host")
    after = state(project)
    twin.kill()
    assert [(one["addr"], one["code"]) for one in after["refusals"]] == [(name, "duplicate-host")]
    assert (after["epoch"], after["cohort"]) == (before["epoch"], before["cohort"])
    assert {one["host"]: one["addr"] for one in after["members"]}[name] == clones[name].address


def test_one_is_switched_off_and_the_other_two_finish_with_equal_weights(project, clones):
    first, *others = (clones[seat["host"]] for seat in state(project)["cohort"])
    start = float(await_line(first, r"step 1 loss (\S+)")[1])

    first.kill()
    others[0].run("touch /mnt/runs/go")

    eventually(lambda: state(project)["phase"] == "done", "the end of the run", others)
    weights = [await_line(host, r"rank . of 2 ends with weights (\S+)")[1] for host in others]
    said = "".join(map(journal, others))
    assert weights[0] == weights[1]
    assert "rank 0 of 2 starts at step 20" in said
    assert float(re.search(r"step 50 loss (\S+)", said)[1]) < 0.7 * start
