"""deploy.launcher and deploy.secrets, from the file to what a host starts and logs."""

import json
import os
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.config import load_cluster
from flodl_deploy.config.script import secret_values
from flodl_deploy.planning.work import settings_diff
from flodl_deploy.workloads.torch import manifest_for, secrets_check
from flodl_modules.module_utils.agent import route
from flodl_modules.module_utils.agent.secrets import Masking, read_secrets
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.install.release import SECRETS
from flodl_modules.module_utils.teardown.retirement import _remove_credentials
from tests.control.test_source_folder import write
from tests.deploy.project import REPO

from .rig import TOKEN, Rig

SECRET = "s3cr3t-of-ours"


def load(folder, **deploy):
    content = {"join": {"bin": "train.py"}, "deploy": {"workload": "torch", "hosts": {"a": {}}, **deploy}}
    (folder / "fdl.cluster.yml").write_text(yaml.safe_dump(content))
    return load_cluster(folder / "fdl.cluster.yml")


@pytest.mark.parametrize(
    ("deploy", "words"),
    [
        ({"launcher": "go --rank $NODERANK"}, "may hold NODE_RANK"),
        ({"launcher": "go --key $KEY", "secrets": ["KEY"]}, r"unknown variable \$KEY"),
        ({"launcher": "cd x && go"}, "launcher: sh"),
        ({"launcher": "A=1 go"}, "deploy.env"),
        ({"launcher": "go 'on"}, "quotes"),
        ({"launcher": "go $(hostname)"}, r"Write \$\$"),
        ({"launcher": " "}, "does not begin with a program"),
        ({"secrets": [f"KEY={SECRET}"]}, "Give only a name"),
        ({"secrets": {"KEY": SECRET}}, "deploy.secrets"),
        ({"secrets": ["CUDA_VISIBLE_DEVICES"]}, "reserved"),
        ({"secrets": ["KEY"], "env": {"KEY": SECRET}}, "conflict"),
    ],
)
def test_a_mistake_in_the_file_is_explained(tmp_path, deploy, words):
    with pytest.raises(Refusal, match=words) as caught:
        load(tmp_path, **deploy)
    assert SECRET not in str(caught.value)


def test_a_new_secret_makes_a_new_release_and_shows_nowhere(tmp_path, monkeypatch):
    cluster, manifests = load(tmp_path, secrets=["OUR_KEY"]), []
    for refused in (lambda: secret_values(cluster), lambda: read_secrets(tmp_path, cluster.secrets)):
        with pytest.raises(Refusal, match=r"(?s)OUR_KEY.*secret-missing"):
            refused()
    for value in (SECRET, f"{SECRET}2"):
        monkeypatch.setenv("OUR_KEY", value)
        manifests.append(manifest_for(cluster, cluster.hosts[0], "t", secrets_check(cluster, TOKEN)))
    (diff,) = settings_diff(cluster, *manifests)
    assert "(new)" in diff["after"] and SECRET not in json.dumps([manifests, diff, cluster.merged])


def test_a_retired_host_keeps_no_secret(tmp_path):
    layout = Layout(tmp_path)
    write(layout.releases / "old", dict.fromkeys([*SECRETS, "release.json"], SECRET))
    assert _remove_credentials(layout, False) == ["remove the token"]
    assert [file.name for file in (layout.releases / "old").iterdir()] == ["release.json"]


@given(
    st.lists(st.sampled_from(["abab", "ab", "a", "x", " ", 'q"\\z9']), max_size=10).map("".join),
    st.lists(st.integers(1, 6), min_size=60, max_size=60),
)
def test_no_secret_is_shown_wherever_a_line_is_cut(text, sizes):
    masking, data, rest, shown = Masking(["abab", 'one line\nq"\\z9']), text.encode(), b"", []
    for size in sizes:
        part, rest = masking.split(rest + data[:size])
        data = data[size:]
        shown.append(masking.hide(part))
    whole = b"".join([*shown, masking.hide(rest)])
    assert whole == masking.hide(text.encode()) and b"abab" not in whole and b"z9" not in whole
    assert b"z9" not in masking.hide(json.dumps(text).encode())


def test_a_launcher_is_refused_beside_any_public_address(monkeypatch):
    monkeypatch.setattr(route, "interfaces", lambda: [("eth0", "10.0.0.2"), ("eth1", "2606:4700::1")])
    with pytest.raises(Refusal, match=r"(?s)eth1.*network: trusted"):
        route.require_no_public_address()


def test_the_vllm_example_gives_each_host_the_options_of_vllms_guide(tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$VLLM_HOST_IP" "$@"')
    (tmp_path / "vllm").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "NNODES": "2", "NPROC_PER_NODE": "8", "NODE_ADDR": "own"}
    env |= {"MASTER_ADDR": "head", "MASTER_PORT": "7"}
    for rank, role in (("0", ""), ("1", " --headless")):
        command = ["sh", REPO / "examples/vllm/serve.sh", "org/model"]
        assert subprocess.check_output(command, env={**env, "NODE_RANK": rank}, text=True) == (
            f"own serve org/model{role} --tensor-parallel-size 8 --pipeline-parallel-size 2 "
            f"--nnodes 2 --node-rank {rank} --master-addr head --master-port 7\n"
        )


SCRIPT = """
echo "$1 $FLODL_EPOCH $NPROC_TOTAL $PLACE" > "$FLODL_CHECKPOINT_PATH/seen-$NODE_RANK"
[ "$FLODL_EPOCH" = 1 ] || until [ -e "$FLODL_CHECKPOINT_PATH/end" ]; do sleep 0.1; done
printf 'bad key %.4s' "$OUR_KEY"; sleep 1.5; echo "${OUR_KEY#????}"; exit 3
"""


@pytest.mark.slow
def test_a_launcher_is_supervised_as_torchrun_is_and_its_secret_is_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("OUR_KEY", SECRET)  # as a clone inherits it
    deploy = {"launcher": "env 'PLACE=$$ ${NODE_RANK}of$NNODES' sh", "secrets": ["OUR_KEY"], "max_tries": 2}
    with Rig(tmp_path, SCRIPT, join={"args": ["$HOME;x"]}, network="trusted", **deploy) as rig:
        hosts = [rig.host("a"), rig.host("b")]
        rig.state(epoch=2, phase="training")
        seen = [rig.checkpoints / f"seen-{rank}" for rank in (0, 1)]
        wanted = ["$HOME;x 2 2 $ 0of2\n", "$HOME;x 2 2 $ 1of2\n"]
        rig.state(lambda _: [file.exists() and file.read_text() for file in seen] == wanted)
        (rig.checkpoints / "end").touch()
        state = rig.state(phase="failed")

        assert "bad key" in json.dumps(state) and "********" in json.dumps(state)
        assert any("********" in host.log for host in hosts)
        written = [file.read_bytes() for file in (tmp_path / "clusters").rglob("*") if file.is_file()]
        assert not any(SECRET[4:].encode() in data for data in [*written, json.dumps(state).encode()])
