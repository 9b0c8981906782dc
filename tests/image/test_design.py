"""From a cluster file to the hosts that are baked, and to what their image holds."""

import json
import re

import pytest
import yaml

from flodl_modules.module_utils.findings import Refusal
from flodl_modules.plugin_utils.config import load_cluster, unsupported, with_inventory
from flodl_modules.plugin_utils.image.builders import builders, check_sealable
from flodl_modules.plugin_utils.image.design import Design
from tests.deploy.project import REPO

from .support import TOKEN

BUILDER = {"user": "op", "flodl_home": "/home/op/.flodl", "python": "/usr/bin/python3"}
TORCH = {"workload": "torch", "controller": {"host": "ctl"}}
NODES = {
    "model": "a/b",
    "nodes": [{"addr": f"{name}:1", "ssh": name, "ckpt_dir": "m"} for name in ("ctl", "n")],
}
RECIPE = {"bin": "/train"}


@pytest.fixture
def load(tmp_path):
    def load(**content):
        (tmp_path / "fdl.cluster.yml").write_text(yaml.safe_dump(content))
        return load_cluster(tmp_path / "fdl.cluster.yml")

    return load


def design_of(cluster):
    cluster = with_inventory(cluster, {}, ["builder"])
    design = Design(cluster, cluster.host("builder"))
    design.check()
    return design


def outcome(work):
    try:
        return " ".join(work())
    except Refusal as refusal:
        return refusal.findings[0].code


@pytest.mark.parametrize(
    ("content", "inventory", "baked"),
    [
        ({"join": RECIPE}, "default", "default"),
        ({"join": RECIPE}, "", "no-hosts"),
        ({"join": RECIPE, "deploy": {"hosts": {"a": {}, "b": {}}}}, "a b", "a b"),
        ({"join": RECIPE, "deploy": {"hosts": {"a": {}}}}, "default", "default"),
        ({"join": RECIPE, "deploy": {"hosts": {"a": {}}}}, "a nas", "which-builder"),
        ({"join": RECIPE, "deploy": TORCH}, "ctl default", "default"),
        ({"join": RECIPE, "deploy": TORCH}, "ctl", "no-hosts"),
        ({"pipeline": NODES}, "ctl n default", "default"),
        ({"pipeline": NODES}, "ctl n", "n"),
    ],
)
def test_the_builders_are_never_the_controller_and_never_a_guess(load, content, inventory, baked):
    assert outcome(lambda: builders(load(**content), inventory.split(), limited=False)) == baked


def test_a_whole_inventory_is_sealed_only_when_a_limit_says_so(load):
    check_sealable(load(join=RECIPE), ["a", "b"], limited=True)
    with pytest.raises(Refusal, match=r"a, b.*which-builder"):
        check_sealable(load(join=RECIPE), ["a", "b"], limited=False)


@pytest.mark.parametrize(
    ("deploy", "libtorch", "asked", "baked"),
    [
        ({}, "auto", None, "cu128 rocm7.0 cpu"),
        ({}, "auto", ["cu126", "cpu", "cpu"], "cu126 cpu"),
        ({}, "12.6", None, "cu126"),
        ({}, "cpu", ["cu128"], "conflict"),
        ({}, None, ["cu128"], "conflict"),
        ({}, "auto", ["cu130"], "bad-value"),
        (TORCH, None, None, "cu130 rocm7.2 cpu"),
        (TORCH, "cpu", None, "cpu"),
        (TORCH, None, ["cu126", "cpu"], "cu126 cpu"),
        (TORCH, "cpu", ["cu126"], "conflict"),
        (TORCH, "auto", ["cu128"], "bad-value"),
    ],
)
def test_the_variants_to_bake(load, deploy, libtorch, asked, baked):
    join = RECIPE | ({"libtorch": libtorch} if libtorch else {})
    cluster = load(join=join, deploy=deploy | ({"image": {"variants": asked}} if asked else {}))
    assert outcome(lambda: design_of(cluster).variants) == baked


@pytest.mark.parametrize("deploy", [{}, TORCH], ids=["flodl", "torch"])
def test_an_image_holds_no_token_password_or_name_of_its_builder(load, deploy):
    source = {"from": "git+https://me:hunter2@example.org/a.git#v1", "bin": "train"}
    join = {"token": TOKEN, "source": source, "ssh": {"target": "ctl"}, "data_source": "sshfs://nas/data"}
    design = design_of(load(join=join, deploy=deploy | {"env": {"HF_TOKEN": "x"}}))

    image = design.image(BUILDER, has_token=True)

    assert not re.search(f"{TOKEN}|hunter2|builder", json.dumps(image.to_json()))
    assert image.awaits == ["token", "tunnel", "data"]
    assert [one.code for one in design.warnings()] == ["no-discovery"] * bool(deploy) + ["secret-in-image"]


def test_clones_of_an_open_cluster_await_nothing(load):
    window = {"discovery": True, "min_rank_start": 1, "open_admission": True}
    cluster = load(
        join=RECIPE, cluster={"controller": {"host": "c", "path": "/", "join": window}, "workers": []}
    )
    assert design_of(cluster).image(BUILDER, has_token=False).awaits == []


def test_the_manuals_cluster_files_can_be_baked(load):
    examples = map(
        yaml.safe_load, re.findall(r"```yaml\n(.*?)```", (REPO / "docs/image.md").read_text(), re.S)
    )
    clusters = [load(**example) for example in examples if "cluster" in example]
    assert clusters
    for cluster in clusters:
        assert (cluster.notices, unsupported(cluster)) == ((), [])
        assert design_of(cluster).variants
