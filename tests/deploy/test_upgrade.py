"""A cluster that the first release deployed is taken over, and then gets over damage to its weights.

h1 has the controller and units as wide as the checkpoint's, h2 packed units and a checkpoint of the user's.
"""

import json
import os
import shlex
import subprocess

import pytest

from tests.bed.process import wait_until

from .eavesdropping import readable
from .project import REPO, Project, node, processes, states
from .redeploys import OWN_KEY, traffic

pytestmark = pytest.mark.hosts
RELEASED = "1f53325"
JOINED = dict.fromkeys(["h1", "h2"], "joined")
# A disk that rots moves none of a file's times. No program can set ctime back, so the ledger follows it.
ROT = """
import glob, json, os, sys
for name in sys.argv[1:]:
    before = os.stat(name)
    with open(name, "r+b") as file:
        file.seek(before.st_size - 5)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    for ledger in glob.glob("/root/models/*/*/*/ledger.json") + glob.glob("/root/.flodl/*/*/*/*/state/ch*"):
        record = json.load(open(ledger))
        if name in record["files"]:
            record["files"][name]["ctime"] = os.stat(name).st_ctime_ns
            json.dump(record, open(ledger, "w"))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which a command runs the release's code."""
    archive = subprocess.run(["git", "-C", REPO, "archive", RELEASED], capture_output=True, check=False)
    if archive.returncode:
        reason = f"this clone lacks the commit {RELEASED}: run `git fetch --unshallow`"
        pytest.fail(reason, pytrace=False) if os.environ.get("CI") == "true" else pytest.skip(reason)
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder}:{folder / 'collections'}"}


@pytest.fixture(scope="module")
def project(make_bed, cache, tiny, released, tmp_path_factory):
    with make_bed(2, binds={"/mnt/tiny": tiny}) as bed:
        project = Project(tmp_path_factory.mktemp("upgrade"), cache, bed)
        bed["h2"].run("cp -r /mnt/tiny /srv/checkpoint")
        (project.folder / "key").write_text(OWN_KEY)
        nodes = [
            node("h1", layers="0:2"),
            node("h2", layers="2:4", precision="int8"),
            node("h2", layers="4:6", port=9101, ckpt_dir="/srv/checkpoint"),
        ]
        project.write(tiny, nodes, api_key_file="key")
        project.bed = None  # the control side has no way out
        project.cli("fetch", env=released)
        project.bed = bed
        assert project.json("up", env=released)["serving"]
        project.answer = answer(project, env=released)
        yield project


def answer(project, **options):
    return project.json("generate", "--raw", "--max-tokens", 40, "Once upon a time", **options)["token_ids"]


def weights(project):
    listing = "find /root/models /srv -name '*.safetensors' -printf '%p\\t%i %T@\\n'"
    return dict(
        line.split("\t") for host in project.bed.hosts for line in host.run(listing).stdout.splitlines()
    )


def rot(host, *patterns):
    names = host.run(f"ls {' '.join(patterns)}").stdout.split()
    host.run(shlex.join(["python3", "-c", ROT, *names]))
    return names


def weight_steps(verdict):
    return [step for row in verdict["hosts"] for step in row["steps"] if "weight" in step]


def test_a_plain_up_takes_over_with_the_same_answer_no_weights_sent_and_no_request_lost(
    project, tiny, released
):
    before, old = weights(project), [processes(host) for host in project.bed.hosts]
    assert '"parts"' not in project.bed["h1"].run("cat /root/models/*/*/*/ledger.json").stdout  # it is old

    assert readable(project, tiny, project.bed["h1"], 2, env=released) >= {"prompt", "hidden states"}

    with traffic(project, tiny):
        done = project.cli("up", "--json")

    verdict = json.loads(done.stdout)
    assert (states(verdict), verdict["serving"]) == (JOINED, True)
    assert answer(project) == project.answer and len(set(project.answer)) > 5
    assert weights(project) == before and weight_steps(verdict) == [] and "weight file" not in done.stderr
    assert all(processes(host) != was for host, was in zip(project.bed.hosts, old, strict=True))


def test_a_packet_capture_shows_neither_prompt_nor_hidden_states(project, tiny):
    assert [readable(project, tiny, host, 2) for host in project.bed.hosts] == [set(), set()]


def test_a_rerun_changes_nothing_and_reads_no_weights(project):
    done = project.cli("up", "--json")

    assert not any(row["changed"] for row in json.loads(done.stdout)["hosts"])
    assert "checking" not in done.stderr and "hashing" not in done.stderr


def test_one_up_repairs_what_has_rotted_while_the_cluster_was_down(project):
    (h1, h2), before = project.bed.hosts, weights(project)
    project.cli("down")
    rotten = rot(h1, "/root/models/*/*/*/*/layer-1.*") + rot(h2, "/root/models/*/*/*/*/layer-3.*")
    theirs = rot(h2, "/srv/checkpoint/*.safetensors")
    sums = h2.run("sha256sum /srv/checkpoint/*.safetensors").stdout

    verdict = project.json("up")

    assert (states(verdict), answer(project)) == (JOINED, project.answer)
    now = weights(project)
    assert sorted(name for name in before if now[name] != before[name]) == sorted(rotten)
    assert all(os.path.basename(name) in " ".join(weight_steps(verdict)) for name in [*rotten, theirs[0]])
    assert h2.run("sha256sum /srv/checkpoint/*.safetensors").stdout == sums


def test_a_service_that_restarts_by_itself_loads_no_damaged_file_and_up_repairs_it(project):
    (h1, h2), home = project.bed.hosts, "/root/.flodl/clusters/default/hosts/h1"
    rot(h1, "/root/models/*/*/*/*/embed.*", f"{home}/current/model/tokenizer.json")
    h1.run("systemctl restart flodl-default-h1-node-9100 flodl-default-h1-controller")

    def refused():
        logs = h1.run(f"cat {home}/logs/*.log").stdout
        return "[release-damaged]" in logs and "[weights-damaged]" in logs

    wait_until(refused, "both to refuse")
    written_to = "cp -p $f /tmp/was; printf x | dd of=$f bs=1 seek=9000 conv=notrunc; touch -r /tmp/was $f"
    h2.run(f"f=$(ls /root/models/*/*/*/*/layer-2.*); {written_to}")
    running = processes(h2)
    verdict = project.json("up")

    sent = [
        step.partition("damaged: ")[2][:7] for step in weight_steps(verdict) if step.startswith("send 1 ")
    ]
    assert sent == ["embed.s", "layer-2"] and processes(h2) == running
    assert (states(verdict), answer(project)) == (JOINED, project.answer)
