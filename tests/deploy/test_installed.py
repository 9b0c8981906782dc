"""The project as a user gets it: a fresh clone, a wheel, or pip's install from git."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.fleet import support as fleet
from tests.manual.pages import follow
from tests.pythons import NEWEST, install_python

from .project import REPO, Project, changes

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree's files, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-co", "--exclude-standard", "-z", cwd=REPO).split("\0")[:-1]:
        if (REPO / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / name, follow_symlinks=False)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "commit",
        "-qm",
        "test",
        cwd=folder,
    )
    return folder


@pytest.fixture(scope="module")
def installed(clone, tmp_path_factory):
    """The programs of an environment that has only the wheel, built by way of the sdist.

    Its Python is the newest, so that these tests cover the newest ansible-core, and all others the oldest.
    """
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "build", "--outdir", folder, clone)
    run(install_python(folder, NEWEST) / "bin/python", "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "-qq", "--no-compile", *folder.glob("*.whl"))
    return folder / "env/bin"


@pytest.mark.long
def test_make_demo_answers_and_listens_on_loopback_only(clone, cache, tmp_path):
    project = Project(tmp_path, cache, programs=clone / ".venv/bin")
    project.env["HOME"] = str(tmp_path)
    try:
        printed = run("make", "demo", f"PYTHON={sys.executable}", cwd=clone, env=project.env)
        pids = [
            json.loads(file.read_text())["child"]
            for file in project.home.glob("clusters/demo/hosts/*/run/*.status")
        ]
        sockets = [line.split() for line in run("ss", "-Hltnup").splitlines()]
        astray = project.cli("down", cwd=clone, env={"FLODL_HOME": str(tmp_path / "other")}, expect=2)
    finally:
        project.cli("down", cwd=clone)

    assert re.search(r"Paris.*fdl-deploy chat.*fdl-deploy down", printed, re.DOTALL)
    assert "[still-running]" in astray.stderr and f"installed under {tmp_path}/other" in astray.stdout
    ours = [row[4] for row in sockets if any(f"pid={pid}," in row[-1] for pid in pids)]
    assert len(ours) >= 3
    assert all(address.startswith("127.0.0.1:") for address in ours)
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_the_wheel_deploys_in_every_form_without_torch_or_root(installed, cache, tmp_path):
    project = Project(tmp_path, cache, programs=installed)
    project.give_up_root()
    project.env["HOME"] = str(tmp_path)
    try:
        follow(project, "start.md#deploy-on-this-machine")
        again = project.json("up")
        beside = project.run("ansible-playbook", "flodl.cluster.deploy")
        (tmp_path / "ansible.cfg").unlink()
        anywhere = project.run(
            "ansible-playbook", "flodl.cluster.deploy", "-e", f"flodl_config={project.file}"
        )
    except BaseException:
        project.cli("down", expect=None)
        raise
    follow(project, "start.md#stop")

    assert changes(anywhere) == changes(beside) == {"localhost": 0}
    assert [(row["state"], row["changed"]) for row in again["hosts"]] == [("joined", False)]
    assert list(tmp_path.glob(".ansible/tmp/flodl-payloads-*/*.modules.survey-*"))
    assert "torch" not in run(installed / "pip", "list")
    assert re.fullmatch(r"fdl-deploy \d+\.\d+\.\d+\n", project.cli("--version").stdout)


@pytest.mark.hosts
@pytest.mark.long
def test_the_newest_ansible_deploys_over_ssh_and_retires_a_host(installed, make_bed, tmp_path):
    """Reaching a host outside the play is where we use most of what Ansible does not promise to keep."""
    with make_bed(3) as bed:
        fleet.prepare(bed)
        project = fleet.control_node(bed, tmp_path / "project")
        project.programs = installed
        fleet.write(project, {"h2": {}, "h3": {"ssh": {"user": "op"}}})
        assert fleet.rows(project.json("up")) == {"h2": ("dialing", True), "h3": ("dialing", True)}

        fleet.write(project, {"h2": {}})
        assert fleet.rows(project.json("up")) == {"h2": ("dialing", False), "h3": ("retired", True)}
        assert (fleet.traces(bed["h3"]), fleet.authorized(bed)) == ([], ["h2"])


def test_pip_takes_the_newest_ansible_that_the_collection_accepts(installed):
    accepted = yaml.safe_load((REPO / "meta/runtime.yml").read_text())["requires_ansible"]
    minor = re.search(r"^ansible-core==2[.](\d+)", run(installed / "pip", "freeze"), re.MULTILINE)[1]
    assert accepted == f">=2.19.0,<2.{int(minor) + 1}"


def test_pip_installs_the_same_files_from_git(clone, installed, tmp_path):
    run(
        installed / "pip",
        "install",
        "-qq",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path,
        f"git+file://{clone}",
    )
    (packages,) = installed.parent.glob("lib/*/site-packages")

    def files(root):
        found = [*root.glob("flodl_*/**/*"), *root.glob("ansible_collections/**/*")]
        wanted = (file for file in found if file.is_file() and not re.search("pycache|dist-info", str(file)))
        return {file.relative_to(root): file.read_bytes() for file in wanted}

    assert Path("ansible_collections/flodl/cluster/playbooks/deploy.yml") in files(tmp_path)
    assert files(tmp_path) == files(packages)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("module", "flodl_modules/modules/[a-z]*.py"),
        ("role", "roles/*"),
        ("inventory", "flodl_modules/inventory/[a-z]*.py"),
    ],
)
def test_ansible_doc_shows_everything(installed, tmp_path, kind, pattern):
    names = sorted(f"flodl.cluster.{path.stem}" for path in REPO.glob(pattern))
    shown = run(
        installed / "ansible-doc", "--json", "-t", kind, *names, cwd=tmp_path, stdin=subprocess.DEVNULL
    )
    assert sorted(json.loads(shown)) == names
    assert '"error"' not in shown
