"""`ansible-test sanity` on the collection that `make collection` builds, with both ends of ansible-core."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.project import BIN, REPO
from tests.pythons import NEWEST, OLDEST, install_python

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
WANTED_PIP = (
    "from types import SimpleNamespace as Python;"
    "from ansible_test._internal.python_requirements import get_venv_packages;"
    "print(get_venv_packages(Python(version=''))['pip'].replace('.', '_'), end='')"
)


def run(*command, path=(BIN,), cwd=None, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")}
    env |= {"PATH": os.pathsep.join([*map(str, path), env["PATH"]]), **variables}
    done = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


def sanity(folder, programs, pythons, *options):
    """`pythons` has each interpreter by its version. Returns what ansible-test printed."""
    run("make", "collection", f"DIST={folder}", cwd=REPO)
    (archive,) = folder.glob("*.tar.gz")
    run("ansible-galaxy", "collection", "install", "--offline", "--force", "-p", folder, archive)
    cache = folder / "home/.ansible/test/cache"
    cache.mkdir(parents=True)
    pip = run(programs / "python", "-c", WANTED_PIP)
    shutil.copy(Path(__file__).with_name("get_pip.py"), cache / f"get_pip_{pip}.py")
    targets = [f"--target-python={version}@{python}" for version, python in pythons.items()]
    collection = folder / "ansible_collections/flodl/cluster"
    command = ["ansible-test", "sanity", "--color=no", *targets, *options]
    path = [programs, *(python.parent for python in pythons.values())]
    return run(*command, path=path, cwd=collection, HOME=str(folder / "home"))


def test_it_passes_with_our_ansible_and_the_oldest_python_of_a_host(tmp_path):
    ours = "{}.{}".format(*sys.version_info)
    oldest = install_python(tmp_path, OLDEST) / "bin/python"

    printed = sanity(tmp_path, BIN, {ours: BIN / "python", OLDEST: oldest})

    assert f'"import" on Python {OLDEST}' in printed and '"validate-modules"' in printed


def test_it_passes_with_the_newest_ansible(tmp_path):
    """But for pylint, which that version installs partly from GitHub."""
    programs = tmp_path / "env/bin"
    run(install_python(tmp_path, NEWEST) / "bin/python", "-m", "venv", programs.parent)
    run(programs / "pip", "install", "-qq", "ansible-core<2.23")

    printed = sanity(tmp_path, programs, {NEWEST: programs / "python"}, "--skip-test=pylint")

    assert f'"import" on Python {NEWEST}' in printed and '"validate-modules"' in printed
