"""Every example file of the manual is read by whatever would read it for a user."""

import ast

import pytest
import yaml

from flodl_deploy.config import load_cluster, unsupported
from flodl_deploy.config.schema import cluster_schema

from .pages import DOCS, PAGES, REPO, blocks, example

FOREIGN = {"jobs", "probe", "scrape_configs", "write_files"}  # GitHub, GitLab, Prometheus and cloud-init
YAML = [block for page in PAGES for block in blocks(page, "yaml")]
PLAYS = [block for block in YAML if isinstance(yaml.safe_load(block.text), list)]
CLUSTERS = [block for block in YAML if block not in PLAYS and not FOREIGN & yaml.safe_load(block.text).keys()]


def base_for(block):
    """What a fragment is laid over: the file that its page leads with, or that of its job."""
    content = yaml.safe_load(block.text)
    if block.text.startswith("# fdl.cluster.yml") or "model" in content.get("pipeline", ()):
        return None
    if block.page.parent == DOCS and next(blocks(block.page, "yaml")).text.startswith("# fdl.cluster.yml"):
        return example(block.page.name)
    return example("train.md" if "join" in content else "serve.md")


@pytest.mark.parametrize("block", CLUSTERS, ids=str)
def test_a_cluster_file_loads_without_a_warning_and_can_be_deployed(block, tmp_path):
    assert yaml.safe_load(block.text).keys() <= cluster_schema()["properties"].keys()
    if base := base_for(block):
        (tmp_path / "fdl.yml").write_text(yaml.safe_dump(base))
    (tmp_path / "fdl.cluster.yml").write_text(block.text)

    cluster = load_cluster(tmp_path / "fdl.cluster.yml")

    assert (cluster.notices, unsupported(cluster)) == ((), [])
    assert cluster.workload


@pytest.mark.parametrize("file", sorted(REPO.glob("inventory/**/*.yml")), ids=lambda file: file.name)
def test_the_clones_examples_can_be_deployed(file):
    assert unsupported(load_cluster(file)) == []


@pytest.mark.parametrize("block", PLAYS, ids=str)
def test_a_play_names_our_roles_and_their_variables(block):
    (play,) = yaml.safe_load(block.text)
    given, known = set(play.get("vars", ())), {"role"}
    for role in ({"role": role} if isinstance(role, str) else role for role in play["roles"]):
        specs = REPO / "roles" / role["role"].removeprefix("flodl.cluster.") / "meta/argument_specs.yml"
        known |= yaml.safe_load(specs.read_text())["argument_specs"]["main"]["options"].keys()
        given |= role.keys()
    assert given <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_these_tests(page):
    """Each block names a language that is checked, or one that holds neither our files nor our commands."""
    assert list(blocks(page, "", "yml", "toml", "ini", "json", "bash", "shell")) == []
    for block in blocks(page, "python"):
        ast.parse(block.text)
