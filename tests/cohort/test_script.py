"""A script's way to a host: the file's settings, its requirements and its files."""

import contextlib
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.config import load_cluster, unsupported, with_inventory
from flodl_deploy.supply.requirements import ScriptNeeds
from flodl_deploy.supply.target import Target
from flodl_deploy.workloads.torch import controller_service, host_service, plan_cohort
from flodl_modules.module_utils.agent.offer import prepare_offer
from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.script.prepare import Preparation
from flodl_modules.module_utils.script.record import Record, ScriptStore
from flodl_modules.module_utils.script.requirements import read_requirements
from flodl_modules.module_utils.source.order import Folder, Order, Origin, Source

LINUX = Target("linux", "x86_64")
TORCH = "join: {bin: train.py}\ndeploy: {workload: torch, checkpoint_path: /runs%s}\n"
TUNNELLED = """
cluster:
  controller: {host: ctl, path: /p, join: {discovery: true, min_rank_start: 1, tunnel_only: true}}
  workers: [{host: w, local_devices: [1], nccl_socket_ifname: ib0, path: /p, data_path: /d, tunnel: true}]
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "fdl.cluster.yml").write_text(text)
        return load_cluster(tmp_path / "fdl.cluster.yml")

    return load


def roster(cluster):
    return controller_service(cluster, cluster.hosts[0])["settings"]["window"]["roster"]


def test_the_controllers_host_trains_only_where_it_is_listed(load):
    assert roster(load(TORCH % ", controller: {host: ctl}, hosts: {a: {}}")) == ["a"]
    listed = load(TORCH % ", hosts: {a: {}, b: {join: {host: bee}}}")
    assert (listed.controller.host, roster(listed)) == ("a", ["a", "bee"])
    adopting = with_inventory(load(TORCH % ", controller: {host: ctl}"), {"ctl": {}, "x": {}, "y": {}})
    assert roster(adopting) == ["x", "y"]


def test_a_worker_gets_an_agent_and_a_tunnelled_controller_only_loopback(load):
    cluster = load(TUNNELLED + TORCH % "")
    service = host_service(cluster, cluster.host("w"))
    recipe = service["settings"]["recipe"]
    assert (recipe["devices"], recipe["data_path"], recipe["ssh"]["target"]) == ((1,), "/d", "ctl")
    assert (recipe["controller_host"], service["env"]) == ("127.0.0.1", {"NCCL_SOCKET_IFNAME": "ib0"})
    assert (cluster.controller.bind, unsupported(cluster)) == ("127.0.0.1", [])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (TORCH % "", "no-controller"),
        (TORCH % ", controller: {host: ctl}", "nothing-to-run"),
        (TUNNELLED + TORCH % ", hosts: {direct: {}}", "tunnel-only"),
    ],
)
def test_a_cluster_that_could_never_train_is_refused(load, text, code):
    with pytest.raises(Refusal, match=code):
        plan_cohort(load(text), {}, "token")


def test_a_quorum_without_a_shared_folder_is_warned_of(load):
    cluster = load(TUNNELLED + (TORCH % "").replace(", checkpoint_path: /runs", ""))
    assert [notice.code for notice in cluster.notices] == ["no-checkpoint-path"]


def needs_of(folder, text):
    (folder / "requirements.txt").write_text(text, errors="replace")
    return ScriptNeeds.of("cpu", read_requirements(folder), LINUX)


def test_requirements_are_read_as_pip_reads_them(tmp_path):
    (tmp_path / "more.txt").write_text("-r requirements.txt\ntorchvision\n")
    text = "\ufeff# ours\nPyYAML \\\n >=6  # why\ntorch>=2.1\npywin32; sys_platform == 'win32'\n-r more.txt\n"
    needs = needs_of(tmp_path, text)
    assert needs.requirements == ("numpy", "pyyaml>=6", "torchvision")
    assert needs.imports == ["torch.distributed.run", "torchvision"]


@pytest.mark.parametrize(
    "line",
    [
        "torch==1.13.1",
        "-e .",
        "--index-url https://u:hush@x/",
        "a --hash=sha256:0",
        "a @ https://u:hush@x/a.whl",
        "-r no",
    ],
)
def test_a_requirement_that_cannot_be_met_is_refused_and_no_password_shown(tmp_path, line):
    with pytest.raises(Refusal, match="bad-requirement") as caught:
        needs_of(tmp_path, line)
    assert "hush" not in str(caught.value)


@given(
    st.lists(
        st.sampled_from([*"a-r .;#=<~1[]@\\\n\0'", "torch", "os_name", "extra", " in ", "'x'"]), max_size=12
    )
)
def test_no_requirements_file_crashes_or_smuggles_in_an_option(tmp_path_factory, parts):
    with contextlib.suppress(Refusal):
        needs = needs_of(tmp_path_factory.getbasetemp(), "".join(parts))
        assert all(need[0].isalnum() for need in needs.requirements)


class Origins:
    """A project's folder, and a host to which it is deployed."""

    def __init__(self, folder, layout=None, build=""):
        self.project, self.layout = folder / "project", layout or Layout(folder / "clusters/lab/hosts/a")
        self.project.mkdir()
        self.layout.envs.mkdir(parents=True)
        (self.layout.envs / "ours").symlink_to(sys.prefix)
        self.shelf, source = (
            ScriptStore(self.layout),
            Source(f"file://{self.project}", None, build, "train.py"),
        )
        order = Order(Folder(self.shelf.root), source, Origin.parse(source.from_), {}, "", (), {}, 60, None)
        self.preparation = Preparation(self.shelf, "key", order, {}, 60)

    def deploy(self, **files):
        for name, text in files.items():
            (self.project / f"{name}.py").write_text(text)
        self.preparation.install(Record(self.preparation.look(check=False), {"cpu": "ours"}))

    def form(self):
        offer = prepare_offer(
            self.layout, Recipe("a", "127.0.0.1", 1, libtorch="cpu"), self.shelf.read("key"), None
        )
        offer.lay_out()
        return offer


def files(folder):
    return {file.name: file.read_text() for file in Path(folder).iterdir()}


def test_a_deploy_never_changes_the_folder_of_a_running_script_and_its_output_stays(tmp_path):
    host = Origins(tmp_path, build="python -c 'import sys; print(sys.prefix)' > made")
    assert host.preparation.look(check=True) is None
    host.deploy(train="1", old="")
    first = host.form()
    assert host.preparation.look(check=True) == first.record.script
    (first.cwd / "model.pt").write_text("weights")
    before = files(first.cwd)
    assert Path(before["made"].strip()).resolve() == Path(sys.prefix).resolve()

    (host.project / "old.py").unlink()
    assert host.preparation.look(check=True) is None
    host.deploy(train="2")
    assert files(first.cwd) == before

    assert host.form().signature != first.signature
    assert files(first.cwd) == {"train.py": "2", "model.pt": "weights", "made": before["made"]}
    assert len(list(host.shelf.trees.iterdir())) == 1


def test_a_script_that_does_not_compile_leaves_the_last_good_one(tmp_path):
    host = Origins(tmp_path)
    host.deploy(train="1")
    with pytest.raises(Refusal, match=r"(?s)bad-script.*SyntaxError"):
        host.deploy(train="def (")
    assert files(host.form().cwd) == {"train.py": "1"}


def test_a_damaged_tree_is_noticed_and_laid_down_again(tmp_path):
    host = Origins(tmp_path)
    host.deploy(train="import helper", helper="1")
    record = host.shelf.read("key")
    (host.shelf.trees / record.script.tree / "helper.py").unlink()
    assert not host.preparation.is_in_place(record)
    host.deploy()
    assert host.preparation.is_in_place(record)
    assert files(host.form().cwd) == {"train.py": "import helper", "helper.py": "1"}
