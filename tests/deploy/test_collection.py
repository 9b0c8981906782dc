"""The collection as `ansible-galaxy` builds and installs it, beside the Python package."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest
import yaml

from .project import REPO, Project

pytestmark = pytest.mark.slow
PARTS = ["CHANGELOG.md", "LICENSE", "README.md", "flodl_modules", "meta", "playbooks", "plugins", "roles"]
STRAYS = [
    *("id_ed25519", "vault-password", ".vault_pass", "flodl_secrets", "prod/hosts.yml", "fdl.cluster.yml"),
    *("flodl_modules/tls.pem", "flodl_modules/action/.env", "flodl_modules/modules/probe.py.orig"),
    *("meta/token", "playbooks/group_vars/all.yml", "playbooks/fdl.cluster.yml", "playbooks/vault.yml"),
    *("roles/id_rsa", "roles/data/tls.key", "roles/data/tasks/.vault_pass", "roles/data/tasks/main.yml~"),
]


def near_misses(name):
    """The name cut short, with one letter changed, and with one more."""
    for at in range(len(name)):
        yield from (name[: at + 1], f"{name[:at]}x{name[at + 1 :]}", f"{name[: at + 1]}x")


@pytest.fixture(scope="module")
def our_files():
    listed = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=REPO, text=True)
    return [name for name in listed.split("\0")[:-1] if (REPO / name).exists()]


@pytest.fixture(scope="module")
def clone(our_files, tmp_path_factory):
    """The working tree, with files of a user's among ours."""
    folder = tmp_path_factory.mktemp("clone")
    for name in our_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPO / name, folder / name, follow_symlinks=False)
    for name in [*STRAYS, *(miss for part in PARTS for miss in near_misses(part))]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def project(clone, tmp_path_factory):
    """Ansible looks for collections in the project's folder alone."""
    project = Project(tmp_path_factory.mktemp("galaxy"), None)
    project.env["ANSIBLE_COLLECTIONS_PATH"] = str(project.folder / "installed")
    project.env["ANSIBLE_COLLECTIONS_SCAN_SYS_PATH"] = "false"
    project.run("ansible-galaxy", "collection", "build", "--output-path", project.folder, cwd=clone)
    project.run("ansible-galaxy", "collection", "install", "--offline", *project.folder.glob("*.tar.gz"))
    return project


def test_it_holds_the_collection_and_no_other_part_of_the_clone(project):
    names = {path.name for path in project.folder.glob("installed/ansible_collections/flodl/cluster/*")}
    parts = {"meta", "playbooks", "plugins", "flodl_modules", "roles"}
    assert names == parts | {"FILES.json", "MANIFEST.json", "README.md", "CHANGELOG.md", "LICENSE"}


def test_it_holds_every_file_of_ours_and_none_of_the_users(project, our_files):
    with tarfile.open(*project.folder.glob("*.tar.gz")) as archive:
        packed = {member.name for member in archive if not member.isdir()}
    ours = {name for name in our_files if name.partition("/")[0] in PARTS}
    assert packed == ours | {"FILES.json", "MANIFEST.json"}


def test_make_collection_holds_the_plugins_in_a_real_folder(project, clone, tmp_path):
    path = {"PATH": f"{project.programs}{os.pathsep}{os.environ['PATH']}"}
    project.run(shutil.which("make"), "collection", f"DIST={tmp_path}", cwd=clone, env=path)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        assert [member.name for member in archive if member.issym()] == []
        assert {"plugins/modules/probe.py", "tests/sanity/ignore-2.19.txt"} <= set(archive.getnames())
        assert not {name.replace("flodl_modules", "plugins") for name in STRAYS} & set(archive.getnames())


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
