"""Requirements that name a folder or a URL, as far as they are read."""

import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from flodl_deploy.supply.direct import Direct, require_trusted
from flodl_deploy.supply.local_packages import with_their_needs
from flodl_deploy.supply.requirements import ScriptNeeds
from flodl_deploy.supply.uv_lock import Project
from flodl_modules.module_utils.agent.output import Output
from flodl_modules.module_utils.agent.rank_hook import PACKAGE_PATH
from flodl_modules.module_utils.agent.ranks import with_hook
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.script.requirements import package_roots, read_project, read_requirements
from tests.control.test_source_folder import write

from .test_environment import LINUX, SHA, needs_of, publish


def project(name, *needs, more=""):
    return f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {list(needs)}\n{more}\n'


@pytest.mark.parametrize(
    ("line", "direct"),
    [
        ("git+https://forge/a.git@v1", Direct("git+https://forge/a.git@v1")),
        ("a[x, y] @ git+ssh://git@forge/a@v1", Direct("git+ssh://git@forge/a@v1", "a", "[x,y]")),
        (
            "-e git+https://forge/a#egg=a[x]&subdirectory=b",
            Direct("git+https://forge/a#subdirectory=b", "a", "[x]"),
        ),
        (
            f"a @ https://forge/a.whl ; os_name == 'posix' \\\n {SHA}",
            Direct("https://forge/a.whl", "a", "", SHA),
        ),
        ("a @ git+https://forge/a ; os_name == 'nt'", None),
    ],
)
def test_a_url_is_read_as_pip_reads_it(tmp_path, line, direct):
    assert needs_of(tmp_path, line).terms.direct == (direct,) * bool(direct)


def test_only_the_control_nodes_own_line_starts_a_build_there():
    wanted = [Direct("git+https://forge/a@v1"), Direct("https://forge/b.whl")]
    require_trusted(wanted, ["a @ git+https://forge/a@v1"])
    with pytest.raises(Refusal, match=r"add `git\+https://forge/a@v1` to deploy\.requirements"):
        require_trusted(wanted, ["git+https://forge/a@v2"])


def test_a_package_of_the_source_brings_its_needs_and_is_imported_in_place(tmp_path):
    extras = 'optional-dependencies = {all = ["lab[track]"], track = ["wandb"], docs = ["sphinx"]}'
    files = {
        "requirements.txt": "-e .[all]\n./libs/fork  # ours\n--editable=libs/old\ntqdm",
        "pyproject.toml": project("lab", "torch==2.8.0", "Yaml_Fork>=1", more=extras),
        "libs/fork/pyproject.toml": project("yaml-fork", "leaf<2"),
        "libs/fork/src/yaml/__init__.py": "WHOSE = 'ours'",
        "libs/old/setup.py": "",
    }
    write(tmp_path, files)
    listed = read_requirements(tmp_path)

    lines, (warning,) = with_their_needs(listed)

    needs = ScriptNeeds.of("cpu", lines, LINUX)
    assert (needs.torch[0], needs.requirements) == ("torch==2.8.0+cpu", ("leaf<2", "numpy", "tqdm", "wandb"))
    assert "'libs/old'" in warning.cause
    roots, output = os.pathsep.join(map(str, package_roots(listed, [tmp_path]))), Output(0, print)
    env = with_hook({**os.environ, PACKAGE_PATH: roots}, tmp_path / "hook", "fork", output)
    output.close()
    assert (
        subprocess.check_output([sys.executable, "-c", "import yaml; print(yaml.WHOSE)"], env=env)
        == b"ours\n"
    )
    write(tmp_path, {"requirements.txt": "-e .[trak]"})
    with pytest.raises(Refusal, match="lab has no extra 'trak'"):
        with_their_needs(read_requirements(tmp_path))


def test_a_workspaces_members_are_imported_in_place_unless_they_were_not_sent(tmp_path):
    folder = tmp_path / "lab"
    publish(tmp_path, "leaf", "1.0")
    sources = (
        'core = {workspace = true}\nnear = {path = "../near"}\n[tool.uv.workspace]\nmembers = ["libs/*"]'
    )
    files = {
        "lab/pyproject.toml": project("lab", "core", "near", more=f"[tool.uv.sources]\n{sources}"),
        "lab/libs/core/pyproject.toml": project("core", "leaf; os_name == 'posix'"),
        "near/pyproject.toml": project("near"),
    }
    write(tmp_path, files)
    options = ["--no-config", "--no-cache", "--offline", "--no-index", f"--find-links={tmp_path}/leaf"]
    subprocess.run([find_uv_bin(), "lock", *options, f"--python={sys.executable}"], cwd=folder, check=True)
    exported = Project.of(read_project(folder), ()).lines

    def needs():
        return ScriptNeeds.of("cpu", with_their_needs([*read_requirements(folder), *exported])[0], LINUX)

    assert needs().requirements == ("leaf==1.0", "numpy")
    assert {folder / "libs/core/src", tmp_path / "near"} < {
        *package_roots(read_requirements(folder), [folder])
    }
    (tmp_path / "near/pyproject.toml").unlink()
    with pytest.raises(Refusal, match=r"'\.\./near' does not name a package"):
        needs()
