"""A team's own environment, launcher and secret, on hosts. The tests share one cluster, in this order."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from uv import find_uv_bin

from tests.deploy.project import REPO, Project
from tests.manual.pages import example

from .test_environment import repository

pytestmark = pytest.mark.hosts
NAMES = {"gpu1": "h1", "gpu2": "h2"}
SECRET = "s3cr3t-of-ours"
TELL = 'key = __import__("os").environ["WANDB_API_KEY"]\nprint("key", key, key[::-1])\n'
RESULT = 'open("result.txt", "w").write(str(accelerator.process_index))\n'


def write(project, **deploy):
    ours = {"ssh_config": str(project.bed.ssh_config), "python": "/mnt/venv", "secrets": ["WANDB_API_KEY"]}
    ours |= {"env": {"OMP_NUM_THREADS": "1"}, **deploy}
    project.file.write_text(yaml.safe_dump(example("launcher.md#accelerate", NAMES, {"deploy": ours})))


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory, torch_cache):
    """The hosts have our own environment, read-only. Its programs name it by its path here."""
    binds = {"/mnt/venv": sys.prefix, sys.prefix: sys.prefix}
    binds |= {} if sys.base_prefix.startswith("/usr") else {sys.base_prefix: sys.base_prefix}
    with make_bed(2, binds=binds) as bed:
        project = Project(tmp_path_factory.mktemp("theirs"), torch_cache, bed)
        shutil.copytree(REPO / "examples/accelerate", project.folder / "src")
        with (project.folder / "src/train.py").open("a") as script:
            script.write(TELL + RESULT)
        write(project)
        project.bed = None  # the control side has no way out
        assert [name[:10] for name in project.json("fetch")["environments"]] == ["controller"]
        project.bed = bed
        project.env["WANDB_API_KEY"] = SECRET
        yield project


def followed(project, *arguments, **options):
    """Accelerate's torchrun may log a traceback after a clean run, if the first host is quicker to exit."""
    done = project.cli(*arguments, expect=None, **options)
    assert done.returncode == 0, done.output
    return done.output


def test_accelerate_trains_in_the_hosts_environment_with_a_secret_that_shows_nowhere(project):
    deployed = project.cli("up", "--diff", "-vvvv").output
    log = followed(project, "logs", "--follow")

    assert "process 0 of 2 has 8 batches" in log and "process 1 of 2 has 8 batches" in log
    assert float(re.search(r"epoch 5 loss (\S+)", log)[1]) < 0.01
    assert log.count(f"key ******** {SECRET[::-1]}") == 2
    state = project.json("status")
    assert state["phase"] == "done" and SECRET not in deployed + log + json.dumps(state)
    for host in project.bed.hosts:
        holders = host.run(f"grep -rlF {SECRET} ~/.flodl /etc/systemd /var/log /tmp | xargs stat -c '%a %n'")
        assert re.fullmatch(r"600 \S+/releases/\w+/secrets.json\n", holders.stdout)
        assert "script-" not in host.run("ls ~/.flodl/clusters/default/hosts/*/envs").stdout
    assert not any(
        SECRET in file.read_text(errors="replace") for file in project.home.glob("clusters/**/*.json")
    )


def test_the_log_and_the_results_are_there_after_down(project):
    log, folder = project.cli("logs").stdout, project.folder / "results"
    project.cli("down")

    assert "`logs` and `pull`" in project.cli("status", expect=1).stderr
    assert project.cli("logs", "--follow").stdout == log
    assert "Name one from 1 to 1" in project.cli("logs", "--run", "2", expect=1).stderr
    project.cli("pull", folder)
    pulled = {str(file.relative_to(folder)): file.read_text() for file in folder.glob("h*/*/*")}
    assert pulled == {"h1/run/result.txt": "0", "h2/run/result.txt": "1"}


@pytest.mark.long
def test_a_rerun_changes_nothing_and_a_new_secret_reaches_the_next_run(project):
    project.cli("up")
    followed(project, "logs", "--follow")  # of the first run, if this test runs alone
    project.cli("up")  # which may tidy up after the run
    assert not any(row["changed"] for row in project.json("up")["hosts"])

    log = followed(project, "run", env={"WANDB_API_KEY": "another-one"})

    assert "key ******** eno-rehtona" in log and "another-one" not in log


@pytest.mark.long
def test_a_missing_environment_launcher_or_secret_is_never_green(project):
    write(project, hosts={"h2": {"python": "~/absent"}})
    assert project.refused()[0]["h2"] == ["python-unusable"]
    write(project, launcher="deepspeed")
    assert project.refused(expect=2)[0]["h1"] == ["launcher-missing"]
    write(project)
    assert "[secret-missing]" in project.cli("up", env={"WANDB_API_KEY": ""}, expect=2).output


PYPROJECT = """
[project]
name = "lab"
version = "1"
requires-python = "=={}.{}.*"
dependencies = ["torch==2.13.0", "numpy", "core", "tool @ {}"]
[tool.uv]
environments = ["sys_platform == 'linux'"]
sources.core.workspace = true
workspace.members = ["libs/*"]
"""


@pytest.mark.long
def test_a_locked_project_is_built_and_its_own_package_is_found(project):
    bed, source = project.bed, project.folder / "src"
    write(project, python=None, launcher=None)
    project.bed = None
    project.cli("fetch")
    wheels = next(project.home.glob("cache/wheels/*/torch-2.13.0*")).parent
    (source / "requirements.txt").unlink()
    (source / "src/lab").mkdir(parents=True)
    (source / "src/lab/__init__.py").write_text("NAME = 'ours'")
    (source / "train.py").write_text(
        "import core, lab, sys, tool, torch\nprint(lab.NAME, torch.__version__, sys.prefix)"
    )
    (source / "libs/core").mkdir(parents=True)
    (source / "libs/core/core.py").touch()
    (source / "libs/core/pyproject.toml").write_text('[project]\nname = "core"\nversion = "1"')
    tool = repository(project.folder, "tool", "1", files={"tool.py": ""})
    (source / "pyproject.toml").write_text(PYPROJECT.format(*sys.version_info[:2], tool))
    options = [
        "--offline",
        "--no-cache",
        "--no-index",
        f"--find-links={wheels}",
        f"--python={sys.executable}",
    ]
    subprocess.run([find_uv_bin(), "lock", *options], cwd=source, check=True)
    project.bed = bed

    done = project.cli("run", env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)})

    assert len(re.findall(r"ours 2\.13\.0\S* \S+/envs/script-", done.output)) == 2
