import pytest

from flodl_deploy.config import find_cluster_file, looks_like_cluster_file

from .samples import codes, launcher, pipeline


def test_files_merge_in_order(write, load):
    names = ["org.yml", "fdl.yml", "fdl.cluster.yml", "fdl.deploy.yml", "ci.json", "fdl.ci.yaml"]
    parents = {"fdl.yml": "org.yml", "fdl.ci.yaml": "ci.json", "fdl.deploy.yml": "org.yml"}
    for rank, name in enumerate(names):
        env = ", ".join(f'"V{n}": "{name}"' for n in range(rank, len(names)))
        parent = f'"inherit-from": "{parents[name]}", ' if name in parents else ""
        path = write(f'{{{parent}"deploy": {{"env": {{{env}}}}}}}', name)
    cluster = load(path.with_name("fdl.cluster.yml").read_text(), env="ci")
    assert [file.name for file in cluster.files] == names
    assert cluster.merged == {"deploy": {"env": {f"V{rank}": name for rank, name in enumerate(names)}}}


def test_null_deletes_and_lists_replace(write, load):
    write("join: {bin: b, args: [x, y], persist: true}\ncommands: {a: {run: b}}", "fdl.yml")
    cluster = load("join: {bin: ~, source: {from: 'file:///s'}, args: [z]}\ncommands:\n")
    assert cluster.merged == {"join": {"source": {"from": "file:///s"}, "args": ["z"], "persist": True}}
    assert cluster.notices == ()


def test_the_flag_wins_over_fdl_env(write, load, monkeypatch):
    write("deploy: {name: a}", "fdl.a.yml")
    write("deploy: {name: b}", "fdl.b.yml")
    monkeypatch.setenv("FDL_ENV", "a")
    assert (load("{}").name, load("{}", env="b").name) == ("a", "b")


def test_a_missing_overlay_is_an_error(write, errors):
    write("{}", "fdl.staging.yml")
    (error,) = errors("{}", env="stagin")
    assert error.code == "overlay-missing" and "Did you mean staging?" in error.fix


def test_an_empty_overlay_erases_all_and_says_so(write, load):
    write("# nothing\n", "fdl.ci.yml")
    cluster = load(pipeline(), env="ci")
    assert (cluster.merged, codes(cluster.notices)) == ({}, ["empty-file"])


def test_an_empty_deploy_file_changes_nothing(write, load):
    write("# later\n", "fdl.deploy.yml")
    assert load(pipeline()).workload == "pipeline"


def test_a_cluster_toml_takes_its_deploy_block_from_beside_it(write, load):
    write("deploy: {name: lab}", "fdl.deploy.yml")
    assert load('model = "m"\nnode = [{addr = "a:1", ckpt_dir = "/m"}]', "cluster.toml").name == "lab"


def test_a_shadowed_file_is_pointed_out(write, load):
    write("description: first", "fdl.yaml")
    write("description: second", "fdl.yml")
    cluster = load("{}")
    assert (cluster.merged["description"], codes(cluster.notices)) == ("first", ["file-shadowed"])


@pytest.mark.parametrize("parent", ["fdl.cluster.yml", "loop.yml", "''", "~", "[a]", "https://h/f.yml"])
def test_a_bad_parent_is_refused(write, errors, parent):
    write("inherit-from: fdl.cluster.yml", "loop.yml")
    assert codes(errors(f"inherit-from: {parent}")) == ["bad-inherit"]


def test_a_fault_names_the_file_that_holds_it(write, errors):
    parent = write("\n\ndeploy: {port: 0}", "farm/base.yml")
    (error,) = errors("inherit-from: farm/base.yml\ndeploy: {name: a}")
    assert error.cause.startswith(f"{parent}:3: ")


def test_control_node_paths_follow_the_file_that_declares_them(write, load, tmp_path):
    ours = "deploy: {wheels: mes roues, libtorch_mirror: ../m, conda_channel: ./c, ssh_config: ~/cfg}\n"
    write(ours + pipeline("ssh: {identity_file: key}"), "farm/base.yml")
    cluster = load("inherit-from: farm/base.yml")
    assert (cluster.supply.wheels, cluster.ssh_config) == (tmp_path / "farm/mes roues", tmp_path / "home/cfg")
    assert cluster.supply.libtorch_mirror == str(tmp_path / "m")
    assert cluster.supply.conda_channel == str(tmp_path / "farm/c")
    assert cluster.hosts[0].ssh.identity_file == tmp_path / "farm/key"


@pytest.mark.parametrize(
    ("model", "folder"), [("org/hub", None), ("org/here", "org/here"), ("./gone", "gone"), ("~/m", "home/m")]
)
def test_a_model_is_a_hub_name_or_a_folder(load, tmp_path, model, folder):
    (tmp_path / "org/here").mkdir(parents=True)
    found = load(pipeline().replace("org/model", model)).pipeline.model
    assert found == (str(tmp_path / folder) if folder else model)


def test_the_nearest_file_is_found(write, tmp_path):
    start = write("", "clone/a/b/notes.txt").parent
    assert find_cluster_file(start) is None
    for name in ("cluster.toml", "clone/inventory/fdl.cluster.yml", "clone/a/fdl.cluster.json"):
        nearer = write("", name)
        assert find_cluster_file(start) == nearer


@pytest.mark.parametrize(
    ("name", "text", "ours"),
    [
        ("fdl.cluster.yml", b"\xff\xfe\x00", True),
        ("lab.yml", pipeline(), True),
        ("lab.yml", launcher().encode("utf-16"), True),
        ("lab.yml", "pipeline:\n  model: [broken\n", True),
        ("lab.json", '{\n  "pipeline": {"model": ', True),
        ("lab.yml", "deploy:\n  hosts:\n    a: {ssh: a}\n", True),
        ("lab.yml", "cluster:\n  hosts: [{name: a}]\n", True),
        ("lab.toml", "model = broken\n", True),
        ("hosts.yml", "all:\n  hosts:\n    a:\n", False),
        ("hosts.yml", "cluster:\n  hosts:\n    a: {ansible_host: b}\n  vars: {join: 1}\n", False),
        ("hosts.yml", "deploy:\n  hosts:\n    a:\npipeline:\n  children: {deploy: }\n", False),
        ("hosts.yml", "cluster:\n  hosts: {broken\n", False),
        ("cloud.yml", "plugin: some.cloud\ncluster: prod\n", False),
        ("hosts.toml", "[cluster.vars]\nmodel = 'a'\n", False),
        ("hosts", "[cluster]\na\n[cluster:vars]\njoin=1\n", False),
        ("hosts.ini", "[pipeline]\na\n", False),
    ],
)
def test_our_files_are_told_from_inventories(write, name, text, ours):
    assert looks_like_cluster_file(write(text, name)) is ours


def test_a_folder_or_a_host_list_is_not_ours(tmp_path):
    assert not any(looks_like_cluster_file(tmp_path / name) for name in ("", "a,b,", "x" * 5000, "a\0"))
