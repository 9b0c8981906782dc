"""floDl's workload. h1 has system units and starts with no compiler or sshfs; h2 has user units."""

import json

import pytest
import yaml

from flodl_modules.module_utils.base.files import sha256_file
from tests.deploy.project import processes
from tests.libtorch.archive import small_archive

from .clusters import SECRET, TOKEN, strip, training
from .support import assert_clean, assert_steps, foreseen_and_done, interrupted_in_turn

pytestmark = pytest.mark.hosts
STATE = "/home/op/.flodl/clusters/default/hosts/$(hostname)"
UNIT = "/etc/systemd/system/flodl-default-h1-join.service"


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory):
    hosts = {"h1": {"user": "op"}, "h2": {"ssh": {"user": "op"}, "join": {"data_path": "~/data"}}}
    with make_bed(2) as bed:
        yield training(bed, tmp_path_factory.mktemp("drift"), hosts)


def job(host):
    return [*processes(host), host.run("pgrep -x train").stdout]


def test_the_first_deploy_is_foreseen_on_bare_hosts(project):
    strip(project.bed["h1"], "cc", "sshfs")

    bare = project.json("probe", expect=1)["hosts"]
    checked, done = foreseen_and_done(project)

    assert [host["checks"]["plan"] for host in bare] == [[], []]  # a deploy provides all that they lack
    assert project.json("probe")["ready"]
    assert "install sshfs" in checked.rows["h1"]["steps"]
    for run in (checked, done):
        diff = run.rows["h2"]["diff"]
        assert all(f"+{line}" in diff for line in ("Restart=always", "precompiled/cpu", "cluster: default"))
        assert SECRET not in run.output and TOKEN not in run.output


def test_each_kind_of_drift_is_reported_and_repaired_under_a_running_job(project):
    one, two = project.bed.hosts
    running = job(one)
    one.run(
        f"""set -e
        sed -i 's/^RestartSec=2/RestartSec=77\\nEnvironment=HF_TOKEN={SECRET}/' {UNIT}
        mkdir {UNIT}.d; printf '[Service]\\nRestart=no\\n' > {UNIT}.d/override.conf
        systemctl stop 'flodl-*-data-*'; rm /etc/systemd/system/flodl-*-data-*; systemctl daemon-reload
        echo builds/other > /home/op/.flodl/libtorch/.active
        echo >> {STATE}/current/join.json"""
    )
    two.run(
        f"""set -e
        unit=flodl-default-h2-join.service; rm .config/systemd/user/$unit; systemctl --user mask --now $unit
        systemctl --user disable $(cd .config/systemd/user; ls flodl-*-data-*)
        truncate -s 100 .flodl/libtorch/precompiled/cpu/lib/libtorch.so
        rm {STATE}/source/kept/*/train {STATE}/ssh/data""",
        user="op",
    )

    checked, done = foreseen_and_done(project)

    assert_steps(
        checked,
        "h1",
        "activate libtorch precompiled/cpu",
        "mount op@h1:/home/op/data",
        "the unit of the mount: it is missing",
        "start flodl-default-h1-data",
        "restore the release: join.json was changed",
        "the unit of join: it differs and has the drop-in override.conf",
    )
    assert_steps(
        checked,
        "h2",
        "make the key",
        "authorize its keys at op@h1",
        "libtorch.so is truncated",
        "the unit of the mount: it is disabled",
        "its binary is missing or damaged",
        "the unit of join: it is masked",
        "start join",
        "remove what it no longer needs",
    )
    assert all(
        line in checked.rows["h1"]["diff"] for line in ("-RestartSec=77", "-Restart=no", "-builds/other")
    )
    assert SECRET not in checked.output and checked.notes == ["would restart: nothing that runs"]
    assert job(one) == running and two.run("pgrep -x train")
    loaded = one.run("systemctl show -P Restart -P RestartUSec flodl-default-h1-join")
    assert loaded.stdout.split() == ["always", "2s"]
    assert f"{UNIT}.saved-" in " ".join(done.rows["h1"]["notes"])
    assert "RestartSec=77" in one.run(f"cat {UNIT}.saved-*").stdout
    assert one.run("cat /flodl/data/a", user="op").stdout == "sample\n"
    assert_clean(project)


def test_a_redeploy_killed_as_it_stages_and_as_it_tidies_converges(project):
    """test_interrupted.py does this at every task."""
    one = project.bed["h1"]
    running = job(one)
    project.content["join"]["args"] = ["--steps", "7"]
    project.file.write_text(yaml.safe_dump(project.content))

    tasks, _ = interrupted_in_turn(project, r"\.(release|tidy)$")

    assert len(tasks) == 2 and job(one) == running
    assert all("--steps" in host.run(f"cat {STATE}/current/join.json").stdout for host in project.bed.hosts)


def test_a_rollback_brings_back_a_libtorch_that_was_replaced_in_its_folder(project):
    one, settings = project.bed["h1"], project.file.read_text()
    project.cli("up", "--limit", "h1", "--force")
    content = yaml.safe_load(settings)
    archive = small_archive(project.folder.parent / "other", files={"libtorch/share/other": ""})
    content["deploy"] |= {
        "libtorch_mirror": str(archive.parents[1]),
        "libtorch_sha256": {"cpu": sha256_file(archive)},
    }
    content["join"]["source"]["build"] = "printf '#!/bin/sh\\nexit 7\\n' > train; chmod +x train"
    project.file.write_text(yaml.safe_dump(content))

    done = project.cli("up", "--json", "--limit", "h1", "--force", expect=1)

    project.file.write_text(settings)
    assert json.loads(done.stdout)["restored"] == ["h1"]
    found = one.run("cd /home/op/.flodl/libtorch/precompiled; ls */share/other; pgrep -cx train")
    assert found.stdout == "cpu-previous/share/other\n1\n"


def test_a_purge_with_damaged_records_foresees_and_names_all_that_stays(project):
    one = project.bed["h1"]
    one.run(
        f"""set -e; cd {STATE}/source/run; mkdir ../checkpoints
        echo trained | tee ../checkpoints/7.pt > train.c
        touch -d 2001-01-01 train.c; truncate -s 9 ~/.flodl/clusters/.installed/*-{{site,libtorch}}-*""",
        user="op",
    )

    checked = project.json("down", "--purge", "--check", "--limit", "h1", expect=1)["hosts"][0]
    done = project.json("down", "--purge", "--limit", "h1")["hosts"][0]

    root = STATE.replace("$(hostname)", "h1")
    assert done["state"] == "purged" and set(done["notes"]) <= set(checked["notes"])
    assert f"remove {root}" not in checked["steps"]
    named = [note.partition(" stays")[0] for note in done["notes"]]
    left = one.run("find /home/op/.flodl /etc/systemd/system/flodl-*.saved-* -type f").stdout.split()
    active = "/home/op/.flodl/libtorch/.active"  # as the user had set it
    assert one.run(f"cat {active}").stdout == "builds/other\n"
    left.remove(active)
    assert [file for file in left if not file.startswith(tuple(named))] == []
    kept = ["logs/join.log", "source/checkpoints/7.pt", "source/run/train.c"]
    assert sorted(file for file in left if "saved" not in file) == [f"{root}/{name}" for name in kept]
