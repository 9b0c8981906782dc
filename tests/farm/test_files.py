"""Which files a command reads in a floDl project, and the options that choose them."""

import os
import shutil

import pytest
import yaml
from typer.testing import CliRunner

from flodl_deploy.cli.global_options import apply_global_options
from flodl_deploy.config import declared_token, find_cluster_file, load_cluster
from flodl_deploy.main import COMMANDS, make_app
from flodl_modules.module_utils.access.keys import ensure_farm_key
from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.remote import ssh_options
from tests.manual.pages import example

from .wizard import TOKEN, write_farm


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "FDL_ENV"})
    monkeypatch.chdir(tmp_path)
    write_farm(tmp_path)
    (tmp_path / "fdl.deploy.yml").write_text(yaml.safe_dump(example("train.md#a-farm-from-flodls-wizard")))
    return tmp_path


def farm(project, **options):
    return load_cluster(find_cluster_file(project / "src", "farm"), "farm", **options)


def run(*words):
    return CliRunner().invoke(make_app(), words, catch_exceptions=False)


def test_the_listed_hosts_get_the_wizards_recipe_and_token(project):
    cluster = farm(project)

    assert (cluster.workload, cluster.notices, declared_token(cluster)) == ("flodl", (), TOKEN)
    assert {host.name: host.join.source.from_ for host in cluster.hosts} == dict.fromkeys(
        ["gpu1", "gpu2"], "rsync://op@ctl:/tree"
    )
    assert "fdl.farm.yml is valid: the flodl workload, 2 hosts." in run("validate", "--env", "farm").output


def test_naming_the_list_of_hosts_gives_the_same_farm(project):
    printed = run("validate", "-f", "fdl.deploy.yml", "--env", "farm").output
    assert "fdl.farm.yml is valid: the flodl workload, 2 hosts." in printed


@pytest.mark.parametrize("words", [[], ["--env", "fram"]], ids=["forgotten", "mistyped"])
def test_a_command_without_the_farms_name_is_told_it(project, words):
    with pytest.raises(Refusal, match=r"pass --env farm\."):
        run("validate", *words)


def test_a_farm_without_hosts_is_told_where_to_list_them(project):
    (project / "fdl.deploy.yml").unlink()
    for command in ("validate", "up"):
        assert "deploy.hosts in fdl.deploy.yml" in run(command, "--env", "farm").output


def test_neither_the_projects_recipe_nor_another_cluster_reaches_a_farm(project):
    (project / "fdl.yml").write_text("join: {bin: ./train, args: [wrong]}")
    (project / "fdl.cluster.yml").write_text("deploy: {hosts: {other: {}}}")

    cluster = farm(project)

    assert [(host.join.bin, host.join.args) for host in cluster.hosts] == [(None, ())] * 2
    assert find_cluster_file(project).name == "fdl.cluster.yml"


def test_any_other_overlay_lies_over_the_cluster_file_if_there_is_one(project):
    (project / "fdl.lab.yml").write_text("{}")
    assert find_cluster_file(project, "lab").name == "fdl.lab.yml"
    (project / "fdl.cluster.yml").write_text("{}")
    assert find_cluster_file(project, "lab").name == "fdl.cluster.yml"


@pytest.mark.parametrize(
    ("lost", "code"), [(".fdl", "nothing-to-run"), (".fdl/farm/keys", "file-unreadable")]
)
def test_a_farm_that_lacks_a_part_cannot_be_deployed_but_can_be_stopped(project, lost, code):
    shutil.rmtree(project / lost)

    with pytest.raises(Refusal, match=rf"\[{code}\]"):
        farm(project)

    assert [host.name for host in farm(project, lenient=True).hosts] == ["gpu1", "gpu2"]


def test_clones_get_no_keys_of_their_own_in_a_farm(project):
    with pytest.raises(Refusal, match="keys/flodl-join"):
        run("authorize", "--env", "farm", "clones")


def test_the_farms_key_is_used_only_while_it_is_wanted(project):
    key, keys = project / ".fdl/farm/keys/flodl-join", project / "ssh"
    wanted = (keys, sha256_file(key), key.read_text())

    changes = [bool(ensure_farm_key(*wanted, check=check)) for check in (True, False, True)]

    assert changes == [True, True, False]
    assert f"IdentityFile={keys}/farm" in ssh_options(keys, "tunnel", "~/.ssh/flodl-join", [])
    assert ensure_farm_key(keys, None, None, check=False)
    assert "IdentityFile=~/.ssh/mine" in ssh_options(keys, "tunnel", "~/.ssh/mine", [])


@pytest.mark.parametrize("words", [["-f", "a", "--file=b"], ["--env", "a", "--env=b"]], ids=" ".join)
def test_a_second_file_or_overlay_is_refused(project, words):
    for command in COMMANDS.keys() - {"init"}:
        done = run(command, *words)
        assert (command, done.exit_code, "more than once" in done.output) == (command, 2, True)


@pytest.mark.parametrize(
    ("given", "left", "variables"),
    [
        ("@farm up", "up --env=farm", {}),
        ("-vv --env up -q status --json", "status -vv --env up --json", {"FLODL_VERBOSITY": "0"}),
        ("join --no-ansi @x -- -q", "join @x -- -q", {"FLODL_COLOR": "never"}),
        ("--version", "--version", {}),
    ],
)
def test_flodls_global_options_may_come_first(monkeypatch, given, left, variables):
    monkeypatch.setattr(os, "environ", {})
    assert (apply_global_options(given.split()), os.environ) == (left.split(), variables)
