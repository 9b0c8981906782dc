"""From a cluster file to the hosts that are baked, and to what their image holds."""

import json
import re
from pathlib import Path

import pytest
import yaml

from flodl_deploy.config import load_cluster, unsupported, with_inventory
from flodl_deploy.image.design import Design, builders, check_sealable
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.image.boot import choose, clone_manifest
from flodl_modules.module_utils.image.record import Image, Inputs
from flodl_modules.module_utils.system.hardware import usable_cores
from tests.manual.pages import example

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
    design = design_of(load(join=join, deploy=deploy))

    image = design.image(BUILDER, has_token=True)

    assert not re.search(f"{TOKEN}|hunter2|builder", json.dumps(image.to_json()))
    assert image.awaits == ["token", "tunnel", "data"]
    assert [one.code for one in design.warnings()] == ["no-discovery"] * bool(deploy)


def test_a_variable_named_like_a_secret_is_baked_only_if_the_file_keeps_it(load):
    env = {"HF_TOKEN": "x", "SORT_KEY": "name"}
    with pytest.raises(Refusal, match=r"value of HF_TOKEN, from .*secret-in-image"):
        design_of(load(join={"bin": "/train"}, deploy={"env": env, "image": {"keep": ["SORT_KEY"]}})).check()


def test_clones_of_an_open_cluster_await_nothing(load):
    window = {"discovery": True, "min_rank_start": 1, "open_admission": True}
    cluster = load(
        join=RECIPE, cluster={"controller": {"host": "c", "path": "/", "join": window}, "workers": []}
    )
    assert design_of(cluster).image(BUILDER, has_token=False).awaits == []


def pipeline(tiny, window=None, **block):
    window = {"discovery": True, "min_rank_start": 2} if window is None else window
    cluster = {"controller": {"host": "127.0.0.1", "path": "/", "join": window}, "workers": []}
    return {"cluster": cluster, "pipeline": {"model": str(tiny), **block}}


@pytest.mark.parametrize(
    ("discover", "baked"),
    [({}, "cu130 rocm7.2 cpu"), ({"device": "cpu"}, "cpu"), ({"device": "rocm+cpu"}, "rocm7.2")],
)
def test_a_pipelines_variants_follow_its_clones_device(load, discover, baked):
    assert outcome(lambda: design_of(load(**pipeline("a/b", discover=discover))).variants) == baked


def test_a_pipeline_that_would_refuse_its_clones_is_not_baked(load):
    assert outcome(lambda: design_of(load(pipeline=NODES)).variants) == "no-discovery"


@pytest.mark.parametrize(
    ("keys", "nodes", "refused"),
    [
        ({"start": "manual", "join_timeout": 5}, [], []),
        ({"tunnel_only": True}, [], ["tunnel_only"]),
        ({"start": "manual"}, [{"addr": "127.0.0.1:1", "ckpt_dir": "m"}], ["start"]),
    ],
)
def test_a_pipelines_window_counts_only_where_no_node_is_listed(load, keys, nodes, refused):
    cluster = load(**pipeline("a/b", {"discovery": True, "min_rank_start": 1, **keys}, nodes=nodes))
    assert [re.search(r"join\.(\w+)\.$", one.cause)[1] for one in unsupported(cluster)] == refused


def test_a_clones_stage_takes_its_name_address_device_and_cores_at_boot(load, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path))
    monkeypatch.setenv("FLODL_TESTING_GPU_JSON", '[{"arch": "sm_89"}]')
    design = design_of(load(**pipeline(tiny), deploy={"env": {"A": "file", "B": "file"}}))
    image = Image.from_json(json.loads(json.dumps(design.image(BUILDER, has_token=False).to_json())))

    manifest = clone_manifest(image, choose(image), "c-1", Inputs(TOKEN, {}, [], None, {"A": "boot"}))

    service = manifest["services"]["node-9100"]
    assert "\\u0000" not in json.dumps(manifest)
    assert (manifest["environment"][:6], service["env"]) == ("cu130-", {"B": "file"})
    taken = [
        service["settings"][key] for key in ("addr", "address", "devices", "layers", "fetches", "threads")
    ]
    assert taken == ["c-1:9100", "127.0.0.1", ["cuda"], None, True, usable_cores(Path("/"))]


@pytest.mark.parametrize("page", ["image.md", "image.md#a-pipelines-clones"])
def test_the_manuals_cluster_files_can_be_baked(load, page):
    assert design_of(load(**example(page, changes={"deploy": {"token_file": None}}))).variants
