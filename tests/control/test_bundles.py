"""What each workload ships, what restarts a service, and when the kernels' compiler is needed."""

import io
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from flodl_deploy.config import Cluster, Pipeline, Supply
from flodl_deploy.config.workloads import WORKLOADS
from flodl_deploy.planning.manifest import keyed
from flodl_deploy.supply import app
from flodl_deploy.supply.kernels import kernel_libraries
from flodl_deploy.workloads import app_upload
from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.stage.kernels import build

from .test_supply import make_wheel

LIBRARIES = {f"{variant.name}.so": b"built" for variant in build.VARIANTS}


@pytest.fixture(autouse=True)
def bare(tmp_path, monkeypatch):
    """A control node with no compiler, no kernels and no index. Its kernels' sources are its own."""
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/layers.c").write_text("")
    monkeypatch.setattr(build, "FOLDER", tmp_path / "kernels")
    monkeypatch.setattr(build, "compiler", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    app._digest.cache_clear()
    yield
    app._digest.cache_clear()


def pipeline(wheels=None):
    return Cluster(
        Path("/c.yml"), workload="pipeline", pipeline=Pipeline("m", ()), supply=Supply(wheels=wheels)
    )


def shipped(cluster):
    upload = app_upload(cluster, print)
    return zipfile.ZipFile(io.BytesIO(upload.read(0, upload.size))).namelist()


def restart_keys():
    app._digest.cache_clear()
    manifest = {
        "app": app.app_digest(WORKLOADS["pipeline"].services),
        "token": "",
        "environment": "",
        "model_files": {},
    }
    manifest |= {"nodes": {}, "model": {"signature": ""}}
    modules = {"controller": "flodl_runtime.serving", "stage": "flodl_runtime.stage"}
    specs = {name: {"module": module, "env": {}, "settings": {}} for name, module in modules.items()}
    keys = {name: keyed(manifest, name, spec)["key"] for name, spec in specs.items()}
    return keys | {name: app.app_digest(WORKLOADS[name].services) for name in ("flodl", "torch", "pipeline")}


def test_training_ships_no_model_server_and_compiles_nothing(tmp_path):
    flodl, torch = (shipped(Cluster(Path("/c.yml"), workload=name)) for name in ("flodl", "torch"))

    assert not [name for name in flodl if name.startswith("flodl_runtime")]
    assert "flodl_runtime/training/__main__.py" in torch
    assert not [name for name in torch if re.match("flodl_runtime/(serving|stage)/", name)]
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("flodl_runtime/serving/dashboard/style.css", "controller pipeline"),
        ("flodl_runtime/serving/__main__.py", "controller pipeline"),
        ("flodl_runtime/stage/__main__.py", "stage pipeline"),
        ("flodl_runtime/training/__main__.py", "torch"),
        ("flodl_runtime/protocol.py", "controller stage pipeline torch"),
        ("flodl_modules/module_utils/probe/__init__.py", "pipeline torch flodl"),
        ("flodl_modules/module_utils/main.py", "controller stage pipeline torch flodl"),
    ],
)
def test_an_edit_restarts_only_what_runs_that_file(monkeypatch, edited, changed):
    before = restart_keys()
    monkeypatch.setitem(app._sources(), edited, app._sources()[edited] + b"\n")
    assert {name for name, key in restart_keys().items() if key != before[name]} == set(changed.split())


def test_an_edit_of_the_kernels_restarts_the_stages_and_is_planned_without_a_compiler():
    before = restart_keys()
    (build.FOLDER / "layers.c").write_text("int a;")
    assert {name for name, key in restart_keys().items() if key != before[name]} == {"stage", "pipeline"}


def test_no_service_imports_code_that_its_restart_key_leaves_out():
    import grimp

    graph = grimp.build_graph("flodl_runtime", "flodl_modules", cache_dir=None)
    reached = graph.find_upstream_modules("flodl_runtime", as_package=True)
    reached |= graph.find_upstream_modules("flodl_modules.module_utils.agent", as_package=True)
    assert not [name for name in reached if f"{name.replace('.', '/')}/".startswith(app.DEPLOY_ONLY)]


def test_the_compiler_is_fetched_once_and_only_the_kernels_stay(tmp_path):
    make_wheel(tmp_path / "wheels", "ziglang", build.ZIG_VERSION)
    (wheel,) = (tmp_path / "wheels").iterdir()
    with zipfile.ZipFile(wheel, "a") as archive:
        program = zipfile.ZipInfo(build.ZIG)
        program.external_attr = 0o100755 << 16
        archive.writestr(program, "#!/bin/sh\nprintf built >kernels.so\n")
        archive.writestr(f"ziglang-{build.ZIG_VERSION}.dist-info/RECORD", "")

    assert "flodl_runtime/stage/kernels/neon.so" in shipped(pipeline(wheel.parent))

    kept = {file.name: file for file in (tmp_path / "home").rglob("*") if file.is_file()}
    assert set(kept) == {*LIBRARIES, "contents.json", "lock"}
    kept["neon.so"].write_text("BUILT")
    assert kernel_libraries(pipeline(), print) == LIBRARIES
    for file in build.FOLDER.glob("__pycache__/*"):
        file.unlink()
    assert kernel_libraries(pipeline(), print) == LIBRARIES


def test_without_a_source_of_the_compiler_a_check_passes_and_a_deploy_says_what_to_do(tmp_path):
    app_upload(pipeline(), print, check=True)
    assert not (tmp_path / "home").exists()
    with pytest.raises(Refusal, match=r"(?s)ziglang==.*fdl-deploy fetch"):
        app_upload(pipeline(), print)


def test_only_the_dev_extra_installs_the_compiler():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"ziglang=={build.ZIG_VERSION}" in project["optional-dependencies"]["dev"]
    assert "ziglang" not in str(project["dependencies"])


def test_a_late_import_survives_the_moving_of_the_link_that_a_zipapp_was_started_through(tmp_path):
    (tmp_path / "old.pyz").write_bytes(b"".join(app.pack((), {}).parts))
    (tmp_path / "current").symlink_to("old.pyz")
    script = (
        "import os, sys, zipimport; sys.path.insert(0, 'current'); sys.argv[1:] = ['check'];"
        "exec(zipimport.zipimporter('current').get_code('__main__')); os.remove('current');"
        "import flodl_modules.module_utils.base.owned as late; print(late.__file__)"
    )
    assert "old.pyz" in subprocess.check_output([sys.executable, "-I", "-c", script], cwd=tmp_path, text=True)
