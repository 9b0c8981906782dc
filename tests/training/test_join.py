"""`fdl-deploy join` in the foreground, with a script for a binary."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import yaml

from flodl_deploy.config import load_cluster, with_flags
from flodl_deploy.workloads.flodl import recipe_for
from flodl_modules.module_utils.agent.dialer import BACKOFF
from flodl_modules.module_utils.agent.preparation import Preparation
from flodl_modules.module_utils.agent.recipe import Place, Recipe
from flodl_modules.module_utils.agent.signature import model_signature
from flodl_modules.module_utils.base.commands import backoff
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from tests.bed.process import wait_until
from tests.deploy.project import Project

pytestmark = pytest.mark.slow
TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"
BINARY = f"""#!{sys.executable} -IS
import json, os, sys
if "FLODL_INTERNAL_MODEL_SIG_PROBE" in os.environ:
    sys.exit(print("flodl-model-sig: " + "0" * 64, "flodl-model-sig: " + "AB" * 32, sep="\\n"))
spec = json.loads(bytes.fromhex(os.environ["FLODL_INTERNAL_AGENT_JSON"]))
seen = {{"spec": spec, "args": sys.argv[1:], "env": dict(os.environ), "stdin": sys.stdin.read()}}
print(json.dumps(seen), flush=True)
os.execv("/bin/sh", ["sh", "-c", os.environ.get("THEN", "")])
"""


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, None)
    project.env.update(HOME=str(tmp_path), FLODL_TESTING_GPU_JSON='[{"arch": "sm_86"}, {"arch": "sm_86"}]')
    script(tmp_path / "train", BINARY)
    return project


def joined(project, content, *flags, **options):
    (project.folder / "fdl.yml").write_text(yaml.safe_dump(content))
    return json.loads(project.cli("join", *flags, **options).stdout)


def test_the_binary_gets_floDls_environment(project):
    block = {
        "controller": "ctl:2000",
        "token": TOKEN,
        "bin": "train",
        "host": "a",
        "devices": [1],
        "args": ["$(id)"],
    }
    block |= {"data_path": str(project.folder), "gpu_ram_share": 0.5}
    seen = joined(project, {"join": block}, env={"FLODL_INTERNAL_LOCAL_RANK": "0"}, input="typed")

    assert seen["spec"] == {
        "host": "a",
        "controller_host": "ctl",
        "controller_port": 2000,
        "libtorch": "",
        "salt_hex": TOKEN,
        "local_devices": [1],
        "data_path": str(project.folder),
        "gpu_ram_share": 0.5,
        "model_sig_hex": "ab" * 32,
    }
    assert (seen["args"], seen["stdin"], seen["env"]["FLODL_HOST_NAME"]) == (["$(id)"], "", "a")
    assert [name for name in seen["env"] if "INTERNAL" in name] == ["FLODL_INTERNAL_AGENT_JSON"]


def test_flags_win_and_unset_fields_are_left_out(project):
    block = {"controller": "ctl", "bin": "absent", "host": "a", "devices": [1], "args": ["old"]}
    flags = [
        "other:9",
        "--bin",
        "./train",
        "--host",
        "b",
        "--devices",
        "all",
        "--no-sig-probe",
        "--",
        "--host",
        "--",
    ]
    seen = joined(project, {"join": block}, *flags)

    assert seen["spec"] == {"host": "b", "controller_host": "other", "controller_port": 9, "libtorch": ""}
    assert seen["args"] == ["--host", "--"]


def test_an_empty_tail_replaces_the_arguments_and_the_token_flag_warns(project):
    (project.folder / "fdl.yml").write_text("join: {bin: train, args: [old]}")
    done = project.cli("join", "--token", TOKEN, "--")
    assert json.loads(done.stdout)["args"] == []
    assert "process list" in done.stderr
    assert TOKEN not in done.stderr


def test_a_workers_entry_feeds_its_recipe(project):
    worker = {"host": "a", "local_devices": [1], "nccl_socket_ifname": "eth7", "path": str(project.folder)}
    worker |= {"data_path": str(project.folder), "gpu_ram_share": 0.25, "env": {"ONE": "worker"}}
    controller = {"host": "ctl", "path": "/srv", "join": {"token": TOKEN}}
    cluster = {"controller": controller, "workers": [worker], "env": {"ONE": "cluster", "TWO": "cluster"}}
    seen = joined(project, {"cluster": cluster, "join": {"bin": "train"}}, env={"FLODL_HOST_NAME": "a"})

    fields = [seen["spec"][key] for key in ("controller_host", "local_devices", "data_path", "gpu_ram_share")]
    assert fields == ["ctl", [1], str(project.folder), 0.25]
    assert [seen["env"][name] for name in ("ONE", "TWO", "NCCL_SOCKET_IFNAME")] == [
        "worker",
        "cluster",
        "eth7",
    ]


def test_a_worker_that_tunnels_goes_through_the_controller_and_the_ssh_flag_keeps_the_key(tmp_path):
    worker = {
        "host": "a",
        "local_devices": "all",
        "nccl_socket_ifname": "",
        "path": "/srv",
        "tunnel": True,
        "arch": "builds/sm61",
    }
    content = {
        "cluster": {"controller": {"host": "ctl", "path": "/srv"}, "workers": [worker]},
        "join": {"bin": "train"},
    }
    (tmp_path / "fdl.yml").write_text(yaml.safe_dump(content))
    cluster = load_cluster(tmp_path / "fdl.yml")
    keyed = with_flags(
        cluster, cluster.host("a"), {"ssh": {"target": "old", "user": "ann", "identity_file": "key"}}
    )

    plain = recipe_for(cluster, cluster.host("a"))
    moved = recipe_for(
        cluster, with_flags(cluster, keyed, {"ssh": {"target": "new", "user": None, "port": None}})
    )

    assert (plain.ssh["target"], plain.controller_host) == ("ctl", "127.0.0.1")
    assert (plain.libtorch_root, plain.libtorch) == ("/srv", "builds/sm61")
    assert [moved.ssh[key] for key in ("target", "user", "identity_file")] == ["new", None, "key"]


def test_a_published_tree_is_built_and_its_manifest_honoured(project):
    tree = project.folder / "tree"
    tree.mkdir()
    script(tree / "train.in", BINARY)
    (tree / ".fdl-run.yml").write_text("build: cp train.in out\nbin: out\nargs: [--epochs, 3]\nrun: 0123\n")

    seen = json.loads(project.cli("join", "--source", f"file://{tree}", "--", "ignored").stdout)

    assert (seen["args"], seen["spec"]["run_id"]) == (["--epochs", "3"], "0123")


def test_a_deployed_agent_offers_no_older_build_than_the_published_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FLODL_TESTING_GPU_JSON", '[{"arch": "sm_86"}]')
    (tree := tmp_path / "tree").mkdir()
    source = {"from_": f"file://{tree}", "build": "test ! -e broken && cp /bin/true out", "bin": "out"}
    recipe = Recipe("a", "127.0.0.1", 1, source=source, sig_probe=False)
    place = Place.of(Layout(tmp_path / "clusters/lab/hosts/a"))
    preparation = Preparation(recipe, place, print, deployed=True)
    assert preparation.program().command[0].endswith("/out")

    (tree / "broken").touch()

    with pytest.raises(Refusal, match="build-failed"):
        preparation.program()


@pytest.mark.parametrize(
    ("flags", "env", "code", "said"),
    [
        (["--bin", "train"], {"THEN": "exit 7"}, 7, ""),
        (["--bin", "train"], {"THEN": "kill -9 $$"}, 1, ""),
        (["--bin", "train", "--ssh", "127.0.0.1:1"], {}, 1, "tunnel-failed"),
        (["--bin", "train", "--persist"], {"FLODL_TESTING_GPU_JSON": "[]"}, 2, "gpu-missing"),
        (["--bin", "train", "--persist", "--data-path", "/no/such"], {}, 2, "/no/such"),
        (["--bin", "absent"], {}, 2, "binary-missing"),
        (["--bin", "train", "--source", "file:///x"], {}, 2, "both bin and source"),
        (["--bin", "train", "--identity", "key"], {}, 2, "target"),
        (["--bin", "train", "--libtorch", "cu129"], {}, 2, "cu128"),
        ([], {}, 2, "nothing-to-run"),
    ],
)
def test_exit_codes_tell_what_may_pass_from_what_will_not(project, flags, env, code, said):
    assert said in project.cli("join", *flags, env=env, expect=code).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_agent_ends_the_binarys_whole_tree(project, number):
    escapee = "(setsid sh -c 'echo $$; exec sleep 100' &); echo $$; sleep 100"
    with project.start("fdl-deploy", "join", "--bin", "train", "--persist", env={"THEN": escapee}) as agent:
        pids = [int(agent.stdout.readline().strip().rpartition("}")[2] or 0) for _ in range(3)][1:]
        os.kill(agent.pid, number)

        wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), "the tree to end", 20)


def test_persist_dials_again_after_a_failure(project):
    with project.start("fdl-deploy", "join", "--bin", "train", "--persist", env={"THEN": "exit 1"}) as agent:
        attempts = [json.loads(agent.stdout.readline())["spec"] for _ in range(2)]
        agent.terminate()
    assert attempts[0] == attempts[1]


def test_the_backoff_doubles_up_to_a_minute_with_jitter():
    for streak, ceiling in enumerate([5, 10, 20, 40, 60, 60]):
        pauses = {backoff(BACKOFF, streak) for _ in range(20)}
        assert len(pauses) > 1
        assert all(0.8 * ceiling <= pause <= ceiling for pause in pauses)


def test_a_signature_probe_that_hangs_is_ended(tmp_path):
    binary, said = script(tmp_path / "hang", f"#!/bin/sh\necho $$ >> {tmp_path}/runs; exec sleep 100\n"), []

    assert model_signature([str(binary)], env=os.environ, cwd=None, say=said.append, limit=1) is None

    (pid,) = (tmp_path / "runs").read_text().split()
    assert not Path(f"/proc/{pid}").exists()
    assert "ran past 1 s" in said[0]


def test_a_signature_that_failed_or_is_stale_is_asked_for_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FLODL_TESTING_GPU_JSON", '[{"arch": "sm_86"}]')
    asked, model = tmp_path / "asked", tmp_path / "model"
    binary = script(tmp_path / "train", f"#!/bin/sh\necho >> {asked}; echo flodl-model-sig: $(cat $1)\n")
    recipe = Recipe("a", "127.0.0.1", 1, bin=str(binary), args=[str(model)])
    preparation, program = Preparation(recipe, Place(tmp_path, tmp_path), print, deployed=False), None

    def signature(content=None):
        nonlocal program
        if content:
            model.write_text(content)
        program = preparation.program(program)
        return program.facts["model_sig_hex"], asked.read_text().count("\n")

    assert [signature("none"), signature()] == [(None, 1), (None, 2)]
    assert [signature("a" * 64), signature()] == [("a" * 64, 3)] * 2
    assert signature("b" * 64 + "\n") == ("b" * 64, 4)


def test_a_tree_that_is_being_published_again_is_not_dialled(project):
    """`fdl publish` takes the manifest away first, and writes it last."""
    (tree := project.folder / "tree").mkdir()
    script(tree / "train", BINARY)
    (tree / ".fdl-run.yml").write_text("build: 'true'\nbin: train\nrun: '01'\n")
    flags = ["--source", f"file://{tree}", "--source-build", "true", "--source-bin", "train", "--persist"]
    env = {"THEN": f"rm {tree}/.fdl-run.yml; exit 1"}
    with project.start("fdl-deploy", "join", "127.0.0.1:1", *flags, env=env) as agent:
        try:
            assert any("[nothing-published]" in line for line in agent.stderr)
        finally:
            agent.terminate()
        assert [json.loads(line)["spec"]["run_id"] for line in agent.stdout] == ["01"]
