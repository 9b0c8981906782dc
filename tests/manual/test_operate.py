"""The page on operating a cluster, followed from top to bottom. The tests share one cluster."""

import pytest

from tests.deploy.project import Project

from .pages import DOCS, blocks, example, follow

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def project(make_bed, cache, give_environment, tmp_path_factory):
    assert example("operate.md") == example("../README.md")
    with make_bed(2) as bed:
        give_environment(*bed.hosts, user="op")
        project = Project(tmp_path_factory.mktemp("operate"), cache, bed)
        project.file.write_text(next(blocks(DOCS / "operate.md", "yaml")).text)
        (project.folder / "fdl.deploy.yml").write_text(f"deploy: {{ssh_config: {bed.ssh_config}}}")
        project.cli("up")
        yield project


def test_drift_is_shown_and_repaired(project):
    follow(project, "operate.md#see-what-would-change", {"ssh": f"ssh -F {project.bed.ssh_config}"})


def test_undoing_no_drain_says_so(project):
    assert "h2:9100 was not retired" in project.cli("drain", "--undo", "h2").stderr


def test_a_redeploy(project):
    follow(project, "operate.md#redeploy")


def test_a_host_is_removed(project):
    follow(project, "operate.md#add-and-remove-hosts")


def test_the_purge(project):
    follow(project, "operate.md#stop-and-remove")
