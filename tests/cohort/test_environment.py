"""What a script's files give a host, from real pip and uv and an index of small stand-in wheels."""

import functools
import hashlib
import http.server
import os
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from uv import find_uv_bin

from flodl_deploy.config import Cluster
from flodl_deploy.supply import wheels
from flodl_deploy.supply.own_python import check_own_python
from flodl_deploy.supply.requirements import ScriptNeeds
from flodl_deploy.supply.target import Target
from flodl_deploy.supply.uv_lock import Project
from flodl_deploy.supply.wheelhouses import Wheelhouses
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.ledger import take_stamps
from flodl_modules.module_utils.install.environment import Recipe, ensure_environment
from flodl_modules.module_utils.script.requirements import project_in, read_project, read_requirements
from flodl_modules.module_utils.system.gpus.gpu import Gpu
from flodl_modules.module_utils.system.python import describe_python, interpreter_at
from tests.control.test_source_folder import write

LINUX = Target("linux", "x86_64", "{}.{}".format(*sys.version_info))
PYTORCH = "https://download.pytorch.org/whl"
SHA = "--hash=sha256:" + "0" * 64
CARDS = {
    "none": [],
    "P40": [Gpu(0, "P40", "nvidia", "sm_61", 0, driver="570.172.08", machine="x86_64").to_json()],
    "V100": [Gpu(0, "V100", "nvidia", "sm_70", 0, driver="570.172.08", machine="x86_64").to_json()],
    "H100": [Gpu(0, "H100", "nvidia", "sm_90", 0, driver="580.95.05", machine="x86_64").to_json()],
    "B200": [Gpu(0, "B200", "nvidia", "sm_100", 0, driver="580.95.05", machine="x86_64").to_json()],
    "MI300": [Gpu(0, "MI300", "amd", "gfx942", 0, machine="x86_64").to_json()],
}


def needs_of(folder, text, card="none", build=None, **options):
    (folder / "requirements.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ScriptNeeds.of(build, read_requirements(folder), LINUX, gpus=CARDS[card], **options)


@pytest.mark.parametrize(
    ("text", "card", "torch"),
    [
        ("torch>=2.1", "H100", "torch==2.13.0+cu130 torch===2.13.0"),
        ("torch==2.8.0", "none", "torch==2.8.0+cpu torch==2.8.0"),
        ("torch==2.8.0", "H100", "torch==2.8.0+cu128 torch===2.8.0"),
        ("Torch == 2.8", "P40", "torch==2.8.0+cu126"),
        ("torch~=2.7.0", "B200", "torch==2.7.1+cu128"),
        ("torch>=2.4,<2.9", "MI300", "torch==2.8.0+rocm6.4"),
        ("torch>=2.14", "H100", "torch==2.14.0+cu130 torch===2.14.0"),
        ("torch==2.13.0+cu126", "H100", "torch==2.13.0+cu126"),
        ("torch==2.13.0+cu126\ntorch>=2", "none", "torch==2.13.0+cu126"),
        (f"--extra-index-url {PYTORCH}/cu126\ntorch", "H100", "torch==2.13.0+cu126"),
        (f"-i {PYTORCH}/cu126/\ntorch", "B200", "torch==2.13.0+cu130 torch===2.13.0"),
        (f"--extra-index-url={PYTORCH}/cu126\ntorch", "none", "torch==2.13.0+cpu torch==2.13.0"),
        (f"torch==2.8.0 {SHA}", "H100", "torch===2.8.0"),
    ],
)
def test_a_host_gets_the_release_that_is_asked_for_in_a_build_that_drives_it(tmp_path, text, card, torch):
    needs = needs_of(tmp_path, text, card)
    assert (needs.torch, needs.terms.options) == (torch.split(), ())


@pytest.mark.parametrize(
    ("text", "card", "build", "words"),
    [
        (
            "torch==2.13.0+cu126",
            "B200",
            None,
            r"2.13.0\+cu126 cannot drive B200 .*no-torch-build.*cu130 would",
        ),
        ("torch==2.13.0+cpu", "H100", None, r"2.13.0\+cpu cannot drive H100"),
        ("torch==2.8.0+cu128", "MI300", None, r"cannot drive MI300.*rocm6.4 would"),
        ("torch==2.6.0", "B200", None, r"torch 2.6.0 drives B200.*2.13.0 would"),
        ("torch==2.8.0+cu128", "H100", "cu126", "the file asks for cu126"),
        ("torch==2.8.0", "none", "cu130", "has no build cu130"),
        ("torch==2.8.0+nv25", "none", None, "nv25 is no build"),
        ("torch==2.8.0\ntorch==2.9.0", "none", None, "torch==2.8.0 and torch==2.9.0"),
        ("-i https://u:${AWS_SECRET}@index.example/simple", "none", None, "AWS_SECRET.*deploy.secrets"),
        ("-f ./wheels", "none", None, "deploy.wheels"),
        ("tool-1.0-py3-none-any.whl", "none", None, "does not name a package"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, text, card, build, words):
    with pytest.raises(Refusal, match=f"(?s){words}"):
        needs_of(tmp_path, text, card, build)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_frozen_file_keeps_the_pins_of_pypis_torch_only_where_that_is_the_build(tmp_path, encoding):
    lines = ["torch==2.8.0", "torchvision==0.23.0", "nvidia-cublas-cu12==12.8.4.1", "nvidia-ml-py==13.0"]
    text = "".join(f"{line} \\\r\n    {SHA}\r\n    # via us\r\n" for line in lines).encode(encoding)

    same, other = needs_of(tmp_path, text, "H100"), needs_of(tmp_path, text, "MI300")

    assert set(same.terms.hashes) == set(lines) and set(same.requirements) == {"numpy", *lines[1:]}
    assert other.requirements == ("numpy", "nvidia-ml-py==13.0", "torchvision==0.23.0")
    assert list(other.terms.hashes) == ["nvidia-ml-py==13.0"]


def test_a_python_that_the_release_has_no_wheel_for_is_replaced():
    line = 'old; python_version < "3.12"'
    needs = ScriptNeeds.of("cpu", ["torch==2.8.0", line], replace(LINUX, python="3.14"))
    assert ("3.14" in needs.pythons, needs.standalone, needs.requirements) == (
        False,
        "3.11",
        ("numpy", "old"),
    )


PARTS = [
    "torch",
    "==",
    "===",
    ">=",
    "~=",
    "2.8",
    ".0",
    ".*",
    "+cu126",
    "+",
    " ",
    "\n",
    "\\",
    "-i",
    "-c",
    "-f",
]
PARTS += ["--hash=", SHA, "https://", "u:hush@", "x", "${A}", "--pre", "rc1", "!", ",", "\0"]


@given(st.lists(st.sampled_from(PARTS), max_size=10), st.sampled_from(sorted(CARDS)))
def test_no_file_crashes_shows_a_password_or_passes_on_an_unknown_option(tmp_path_factory, parts, card):
    try:
        needs = needs_of(tmp_path_factory.getbasetemp(), "".join(parts), card)
    except Refusal as refusal:
        assert "://u:hush" not in str(refusal)
    else:
        assert all(
            one.startswith(("--index-url=https", "--find-links=https", "--pre"))
            for one in needs.terms.options
        )
        assert all(line[0].isalnum() for line in (*needs.requirements, *needs.terms.for_uv, *needs.torch))


TORCH = """
from types import SimpleNamespace as Parts
__version__, version = {version!r}, Parts(cuda={cuda!r}, hip=None)
_C, cuda = Parts(_cuda_getArchFlags=lambda: "sm_75 sm_80 sm_90"), Parts(is_available=lambda: True)
"""


def publish(index, name, version, files=None, requires=()):
    """Returns the option that gives the wheel's hash."""
    stem, folder = f"{name.replace('-', '_')}-{version}", index / name
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        **(files or {}),
        f"{stem}.dist-info/METADATA": "\n".join(
            [*metadata, *(f"Requires-Dist: {one}" for one in requires), ""]
        ),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{path},,\n" for path in files))
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    with (folder / "index.html").open("a") as page:
        page.write(f'<a href="{quote(file.name)}#sha256={sha256}">{file.name}</a>\n')
    return f"--hash=sha256:{sha256}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Stands for PyPI, PyTorch's indexes, and a team's own behind a token."""
    folder = tmp_path_factory.mktemp("site")
    for index, version, cuda in [("pypi", "2.8.0", "12.8"), ("cpu", "2.8.0+cpu", None)]:
        files = {
            "torch/__init__.py": TORCH.format(version=version, cuda=cuda),
            "torch/distributed/run.py": "",
        }
        publish(folder / index, "torch", version, files, ["nvidia-cublas-cu12==12.8"] * bool(cuda))
    publish(
        folder / "pypi", "uv", "0.12", {"uv-0.12.data/scripts/uv": f'#!/bin/sh\nexec {find_uv_bin()} "$@"'}
    )
    for name, version in [("numpy", "2.0"), ("nvidia-cublas-cu12", "12.8"), ("leaf", "1.0"), ("leaf", "2.0")]:
        publish(folder / "pypi", name, version)
    for name in ("wandb", "pytest"):
        publish(folder / "pypi", name, "1.0")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.hash = publish(folder / "hush-hush", "tool", "1.0", requires=["leaf"])
        yield server
        server.shutdown()


@pytest.fixture
def build(site, tmp_path, monkeypatch):
    """Gathers wheels and builds from them, as a deploy does. Returns the environment's Python."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"{site.url}/pypi", "PIP_NO_CACHE_DIR": "1"}
    for name, value in {**settings, "FLODL_HOME": str(tmp_path), "TEAM": "hush-hush"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(wheels, "PYTORCH_INDEX", f"{site.url}/")

    def build(needs, **changes):
        found = Wheelhouses(Cluster(tmp_path / "file"), print).for_host(LINUX, needs)
        layout = Layout(tmp_path / "host")
        layout.incoming.mkdir(parents=True, exist_ok=True)
        for wheel in found.wheels:
            (layout.incoming / wheel.sha256).write_bytes(wheel.read(0, wheel.size))
        blobs = {wheel.name: wheel.sha256 for wheel in found.wheels}
        recipe = Recipe(needs.name, [*needs.requirements, *found.own], needs.imports, blobs, found.torch)
        recipe = replace(recipe, **{"constraints": needs.terms.for_uv, **changes})
        ensure_environment(layout, recipe, stall=120, check=False)
        return layout.envs / needs.name / "bin/python"

    return build


def packages(python):
    return describe_python(python, [], {}, 120)["packages"]


@pytest.mark.slow
def test_a_teams_index_constraints_and_hashes_reach_the_environment(site, build, tmp_path):
    (tmp_path / "limits.txt").write_text("leaf<2\nwandb<9\n")
    text = f"--extra-index-url {site.url}/${{TEAM}}\n-c limits.txt\ntorch==2.8.0\n"

    def needs(line):
        return needs_of(tmp_path, text + line, secrets=["TEAM"])

    sound = needs(f"tool==1.0 {site.hash}")
    with pytest.raises(Refusal, match=r"(?i)hash mismatch"):  # on the host, as under deploy.index
        build(sound, constraints=needs(f"tool==1.0 {SHA}").terms.for_uv)
    assert packages(build(sound)) == {"torch": "2.8.0+cpu", "numpy": "2.0", "tool": "1.0", "leaf": "1.0"}
    with pytest.raises(Refusal, match=r"tool-1\.0-py3-none-any\.whl has none of the hashes"):
        build(needs(f"tool==1.0 {SHA}"))
    with pytest.raises(Refusal, match="No wheel of absent") as caught:
        build(needs("absent"))
    assert "********" in str(caught.value) and "hush-hush" not in str(caught.value)


BACKEND = """
import glob, os, shutil
def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], folder))
"""


def repository(parent, name, version, **contents):
    """A git repository of a package whose build needs no index."""
    publish(parent, name, version, **contents)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    write(parent / name, {"pyproject.toml": system, "backend.py": BACKEND})
    commit = "git init -q; git add .; git -c user.name=op -c user.email=op@example.org commit -qm one"
    subprocess.run(["sh", "-ec", commit], cwd=parent / name, check=True)
    return f"git+file://{parent / name}"


@pytest.mark.slow
def test_a_package_from_git_or_a_url_takes_the_place_of_the_indexs(site, build, tmp_path):
    leaf = repository(tmp_path, "leaf", "0.1.dev0", requires=["wandb; extra == 'track'"])
    tool = f"{site.url}/${{TEAM}}/tool/tool-1.0-py3-none-any.whl"
    text = f"torch==2.8.0\nleaf[track] @ {leaf}\n{tool} {site.hash}"

    python = build(needs_of(tmp_path, text, secrets=["TEAM"]))

    others = {"torch": "2.8.0+cpu", "numpy": "2.0", "wandb": "1.0"}
    assert packages(python) == {**others, "tool": "1.0", "leaf": "0.1.dev0"}


PYPROJECT = """
[project]
name = "lab"
version = "1"
requires-python = ">=3.11"
dependencies = ["torch==2.8.0", "leaf<2; sys_platform == 'linux'"]
optional-dependencies = {track = ["wandb"]}
[dependency-groups]
dev = ["pytest"]
"""


@pytest.mark.slow
def test_a_lock_gives_its_versions_with_each_hosts_build_which_must_prove_itself(site, build, tmp_path):
    folder = tmp_path / "lab"
    folder.mkdir()
    (folder / "pyproject.toml").write_text(PYPROJECT)
    options = ["--no-config", "--no-cache", f"--python={sys.executable}", f"--default-index={site.url}/pypi"]
    subprocess.run([find_uv_bin(), "lock", *options], cwd=folder, check=True)
    files = read_project(project_in(folder / "lab", folder))

    def needs(card, *extras):
        project = Project.of(files, extras)
        lines = [*read_requirements(folder), *project.lines]
        return ScriptNeeds.of(None, lines, LINUX, gpus=CARDS[card], pythons=project.pythons)

    assert needs("none").pythons[0] == "3.11"
    common = {"numpy": "2.0", "leaf": "1.0"}
    assert packages(build(needs("none", "track"))) == {**common, "torch": "2.8.0+cpu", "wandb": "1.0"}
    with pytest.raises(Refusal, match=r"torch 2\.8\.0 cannot drive V100 .* kernels only for sm_75"):
        build(needs("V100"), gpus=CARDS["V100"])
    python = build(needs("H100"), gpus=CARDS["H100"])
    assert packages(python) == {**common, "torch": "2.8.0", "nvidia-cublas-cu12": "12.8"}
    with pytest.raises(Refusal, match=r"(?s)trak.*deploy\.extras"):
        needs("none", "trak")
    with pytest.raises(Refusal, match=r"(?s)asks for torch==2\.9\.0.*uv lock"):
        Project.of({**files, "pyproject.toml": PYPROJECT.replace("2.8.0", "2.9.0")}, ())
    with pytest.raises(Refusal, match="cannot export"):
        Project.of({**files, "uv.lock": "<<<<<<< HEAD"}, ())


def test_an_environment_of_the_users_is_judged_and_left_as_it_is(tmp_path):
    folder = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,), python = folder.glob("lib/*/site-packages"), interpreter_at(folder)

    def check(*lines, card="H100", **settings):
        facts = {"path": str(python), **describe_python(python, CARDS[card], {}, 120)}
        return [one.code for one in check_own_python(Cluster(folder, **settings), facts, lines, LINUX)]

    with pytest.raises(Refusal, match="has no torch"):
        check()
    assert check(launcher=("sh",)) == []
    files = {"torch/__init__.py": TORCH.format(version="2.8.0", cuda="12.8"), "torch/distributed/run.py": ""}
    publish(tmp_path, "torch", "2.8.0", files)
    with zipfile.ZipFile(next(tmp_path.glob("torch/*.whl"))) as wheel:
        wheel.extractall(site)
    before = take_stamps(folder)

    assert check("-e .", "a @ git+https://example.org/a", "torch>=2", "nvidia-cublas-cu12==12.8") == []
    assert check("torch==2.9.0") == ["python-differs"]
    for words, refused in {
        r"lacks wandb \(it has none\)": lambda: check("wandb"),
        r"lacks torch>=2.9 \(it has 2.8.0\)": lambda: check(requirements=("torch>=2.9",)),
        "cannot drive MI300 .* it is the build cu128": lambda: check(card="MI300"),
        "no Python to run": lambda: interpreter_at(tmp_path),
    }.items():
        with pytest.raises(Refusal, match=words):
            refused()
    assert take_stamps(folder) == before and not list(folder.rglob("__pycache__"))

    (site / "torch/distributed/run.py").write_text("import libcudart")
    with pytest.raises(Refusal, match=r"(?s)python-unusable.*libcudart"):
        check()
