"""Everyday mistakes get a message that says what is so, and what to do."""

import sys
from xml.etree import ElementTree

import pytest

from flodl_deploy.config import Cluster, Supply
from flodl_deploy.planning.work import model_changes
from flodl_deploy.supply.requirements import ScriptNeeds
from flodl_deploy.supply.target import Target
from flodl_deploy.supply.torch_releases import TORCH
from flodl_deploy.supply.wheelhouses import Wheelhouses
from flodl_modules.module_utils.base.findings import Refusal
from tests.deploy.project import Project
from tests.runtime.rig import free_ports

from .test_supply import make_wheel

pytestmark = pytest.mark.slow
# It runs the remote command on this machine, after a banner on each stream.
SSH = f"""#!{sys.executable}
import os, sys
print("Welcome", flush=True)
print("Authorised use only", file=sys.stderr, flush=True)
os.execlp("sh", "sh", "-c", sys.argv[-1])
"""


@pytest.mark.parametrize("host", ["localhost: {}", "h1: {ssh: h1, address: 127.0.0.1}"])
def test_status_says_that_a_cluster_is_down(tmp_path, host):
    project, (port,) = Project(tmp_path, None), free_ports(1)
    deploy = f"{{workload: torch, port: {port}, hosts: {{{host}}}}}"
    project.file.write_text(f"join: {{bin: /opt/train.py}}\ndeploy: {deploy}")
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)

    said = project.cli("status", expect=1, env={"PATH": f"{tmp_path}:{project.env['PATH']}"}).stderr

    cause, fix = said.splitlines()
    assert cause.startswith(f"error: The cluster default is down: no controller listens on port {port} of ")
    assert fix.startswith("Fix: Start it with `fdl-deploy up`.")


def test_a_limit_that_matches_no_host_is_explained_and_fails_in_junit(tmp_path):
    project = Project(tmp_path, None)
    project.file.write_text("deploy: {hosts: {localhost: {}}}")

    said = project.cli("probe", "--limit", "h33", "--junit", "probe.xml", expect=2).stderr

    assert "--limit h33 matches no hosts. [no-hosts]\nFix: Name some of localhost" in said
    assert "pattern" not in said
    (failure,) = ElementTree.parse(tmp_path / "probe.xml").iter("failure")
    assert failure.get("type") == "no-hosts" and "h33" in failure.text


def test_an_images_variant_that_was_not_fetched_is_named_with_the_command_that_fetches_it(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path))
    wheels = tmp_path / "wheels"
    make_wheel(wheels, "uv", "0.12")
    make_wheel(wheels, "numpy", "2.0")
    make_wheel(wheels, "nvidia_nccl", "1.0")
    make_wheel(wheels, "torch", f"{TORCH}+cu126", ["nvidia-nccl==2.0", "numpy<2"])
    wheelhouses = Wheelhouses(Cluster(tmp_path / "file", supply=Supply(wheels=wheels)), print)

    with pytest.raises(Refusal, match="variant cu126 has not been fetched") as caught:
        wheelhouses.for_variant(Target("linux", "x86_64", "3.12"), ScriptNeeds("cu126", ("numpy==2.0",)))

    assert "`fdl-deploy fetch --platform linux-x86_64-cu126`" in str(caught.value)
    assert "ResolutionImpossible" not in str(caught.value)


def serving(*models):
    first, *others = ({"model": {"name": name, "signature": version}} for name, version in models)
    return {**first, "other_pipelines": others}


@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [
        (serving("a1"), serving("b1"), ["serve b in place of a"]),
        (serving("a1"), serving("a2"), ["serve another version of a"]),
        (serving("a1"), serving("a1", "b1"), ["also serve b"]),
        (serving("a1", "b1"), serving("b1"), ["stop serving a"]),
        (serving("a1"), {**serving("a1"), "draft": serving("d1")["model"]}, ["also serve the draft model d"]),
        (serving("a1"), serving("a1", "a1"), []),
        (None, serving("a1"), []),
    ],
)
def test_a_change_of_models_is_a_step_that_names_them(before, after, steps):
    assert model_changes(before, after) == steps
