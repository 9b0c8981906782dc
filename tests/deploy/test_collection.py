"""The collection as `ansible-galaxy` builds and installs it, beside the Python package."""

import json
import os
import shutil
import sys
import tarfile
import tomllib

import pytest
import yaml

from .project import REPO, Project

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Ansible looks for collections in the project's folder alone."""
    project = Project(tmp_path_factory.mktemp("galaxy"), None)
    project.env["ANSIBLE_COLLECTIONS_PATH"] = str(project.folder / "installed")
    project.env["ANSIBLE_COLLECTIONS_SCAN_SYS_PATH"] = "false"
    project.run("ansible-galaxy", "collection", "build", "--output-path", project.folder, cwd=REPO)
    project.run("ansible-galaxy", "collection", "install", "--offline", *project.folder.glob("*.tar.gz"))
    return project


def test_it_holds_the_collection_and_no_other_part_of_the_clone(project):
    names = {path.name for path in project.folder.glob("installed/ansible_collections/flodl/cluster/*")}
    parts = {"meta", "playbooks", "plugins", "flodl_modules", "roles"}
    assert names == parts | {"FILES.json", "MANIFEST.json", "README.md", "CHANGELOG.md", "LICENSE"}


def test_make_collection_holds_the_plugins_in_a_real_folder(project, tmp_path):
    path = {"PATH": f"{project.programs}{os.pathsep}{os.environ['PATH']}"}
    project.run(shutil.which("make"), "collection", f"DIST={tmp_path}", cwd=REPO, env=path)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        assert [member.name for member in archive if member.issym()] == []
        assert {"plugins/modules/probe.py", "tests/sanity/ignore-2.19.txt"} <= set(archive.getnames())


def test_its_probe_role_passes_a_host_without_libtorch_only_if_that_is_waived(project):
    waived = {"flodl_probe_cpu": True, "flodl_probe_skip_mount": True}
    play = {"hosts": "all", "gather_facts": False, "vars": waived, "roles": ["flodl.cluster.probe"]}
    (project.folder / "play.yml").write_text(json.dumps([play]))
    python = f"ansible_python_interpreter={sys.executable}"
    command = ["ansible-playbook", "-i", "here,", "-c", "local", "-e", python, "play.yml"]

    assert "[libtorch-missing]" in project.run(*command, expect=2).output
    done = project.run(*command, "-e", "flodl_probe_skip_libtorch=true", "-vv")

    assert f"{project.folder}/installed/ansible_collections/flodl/cluster/roles/probe" in done.stdout


def test_the_package_and_both_forms_of_the_collection_have_one_version():
    package = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    galaxy = yaml.safe_load((REPO / "galaxy.yml").read_text())
    bundled = json.loads((REPO / "collections/ansible_collections/flodl/cluster/MANIFEST.json").read_text())
    assert package["version"] == galaxy["version"] == bundled["collection_info"]["version"]
