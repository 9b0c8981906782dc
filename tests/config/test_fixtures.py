"""floDl's and rlx's own example files get their own loaders' verdicts."""

from pathlib import Path

import pytest

from flodl_deploy.config import Ssh, load_cluster, looks_like_cluster_file
from flodl_modules.module_utils.base.findings import Refusal

from .samples import codes, launcher

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
pytestmark = pytest.mark.skipif(not FIXTURES.is_dir(), reason="the upstream example files are not here")

OUTDATED = ["cluster.controller.host", "cluster.controller.port", "cluster.workers"]
REJECTED = {
    "legacy-cluster-master-addr.yml": OUTDATED,
    "legacy-cluster-no-path.yml": OUTDATED,
    "legacy-fdl-scripts.yml": ["Use commands", "commands cannot be a list"],
    "guide-inherit-from.yml": ["b300.yml"],
    "guide-subcommand.yml": ["'docker'", "'entry'", "sub-command"],
    "invalid-device.toml": ["quantum"],
    "invalid-precision.toml": ["unknown precision"],
}


def fixture(name):
    return next(FIXTURES.glob(f"*/{name}"))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.*ml")), ids=lambda path: path.name)
def test_each_file_gets_its_verdict(path):
    assert looks_like_cluster_file(path)
    if path.name not in REJECTED:
        assert load_cluster(path).merged
        return
    with pytest.raises(Refusal) as caught:
        load_cluster(path)
    assert [words for words in REJECTED[path.name] if words not in str(caught.value)] == []


def test_the_guides_workers_keep_every_value():
    first, second = load_cluster(fixture("guide-cluster-schema.yml")).hosts
    assert (first.worker.local_devices, first.worker.docker, first.ssh_implied) == ((0,), "cuda", True)
    assert (second.worker.local_devices, second.worker.arch) == (None, "builds/sm61-sm120")
    options = ("ProxyJump=bastion", "StrictHostKeyChecking=no")
    assert second.ssh == Ssh("node-b", "ubuntu", 2222, Path("/home/me/.ssh/cluster_key"), options)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("cluster-join-example.yml", "token-public"),
        ("guide-join-data-source.yml", "nothing-to-run"),
        ("doc-example.toml", "no-effect"),
    ],
)
def test_a_file_that_loads_may_still_draw_a_remark(name, code):
    assert codes(load_cluster(fixture(name)).notices) == [code]


def test_the_test_overlay_deletes_docker_from_the_example_project(write, load):
    write(fixture("fdl-example.yml").read_bytes(), "fdl.yml")
    commands = load(fixture("cluster-test-example.yml").read_bytes()).merged["commands"]
    assert "docker" not in commands["gpu-test-nccl"]
    assert commands["gpu-test"]["docker"] == "gpu"


def test_the_inheriting_file_loads_once_its_parent_exists(write):
    write(launcher("discovery: true, min_rank_start: 2", []), "home/.flodl/farms/b300.yml")
    assert load_cluster(fixture("guide-inherit-from.yml")).admission.min_rank_start == 4


def test_a_sub_command_file_is_passed_over(write, load):
    write(fixture("guide-subcommand.yml").read_bytes(), "fdl.yml")
    assert list(load(launcher()).merged) == ["cluster"]


def test_rlx_values_survive():
    spill = load_cluster(fixture("spill-minifloat.toml")).pipeline.nodes[0]
    assert (spill.devices, spill.precision) == (("cuda", "cpu"), "f8e4m3")
    seeded = load_cluster(fixture("doc-example.toml")).pipeline.nodes[0]
    assert (seeded.rng_seed, seeded.max_ram_gb) == (42, 44.0)
    example = load_cluster(fixture("cluster.example.toml")).pipeline
    assert (example.policy, example.context, example.reserve_ram_gb) == ("auto", 32768, 6.0)
    assert (example.precision_ladder, example.hop_secs) == (("f16", "mxfp4"), 0.002)
    assert [node.addr for node in example.nodes[2:]] == ["node-b:9100", "node-c:9100"]
    assert example.nodes[1].standby_for == example.nodes[0].addr
