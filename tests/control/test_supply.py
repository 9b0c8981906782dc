import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from flodl_deploy.config import Cluster, Supply
from flodl_deploy.supply.app import pack
from flodl_deploy.supply.requirements import Needs, ScriptNeeds
from flodl_deploy.supply.target import Target
from flodl_deploy.supply.torch_releases import TORCH
from flodl_deploy.supply.wheelhouses import Wheelhouses
from flodl_deploy.supply.wheels import WheelDownloader
from flodl_modules.module_utils.base import commands
from flodl_modules.module_utils.base.findings import Refusal
from tests.libtorch.mirror import Mirror


def make_wheel(folder, name, version="1.0", requires=(), tag="py3-none-any"):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        wheel.writestr(
            f"{name}-{version}.dist-info/METADATA",
            "\n".join(fields + [f"Requires-Dist: {need}" for need in requires]),
        )
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")


def test_wheels_are_gathered_by_the_targets_markers_not_ours(tmp_path):
    source, wheelhouse = tmp_path / "source", tmp_path / "wheelhouse"
    make_wheel(source, "app", requires=['backport; python_version < "3.11"', 'windows; os_name == "nt"'])
    make_wheel(source, "backport", requires=["native"])
    for machine in ("x86_64", "aarch64"):
        make_wheel(source, "native", tag=f"cp310-cp310-manylinux_2_17_{machine}")
    wheelhouse.mkdir()

    WheelDownloader(Target("linux", "aarch64", "3.10"), source, 60, print).gather(wheelhouse, ["app"], None)

    assert sorted(file.name for file in wheelhouse.glob("*.whl")) == [
        "app-1.0-py3-none-any.whl",
        "backport-1.0-py3-none-any.whl",
        "native-1.0-cp310-cp310-manylinux_2_17_aarch64.whl",
    ]


def test_a_wheel_that_two_kits_share_is_downloaded_once(tmp_path, monkeypatch):
    for name, version in {"uv": "0.12", "numpy": "2.0", "one": "1.0", "two": "1.0"}.items():
        make_wheel(tmp_path / "site", name, version)
    links = (f'<a href="{file.name}">{file.name}</a>' for file in list((tmp_path / "site").iterdir()))
    (tmp_path / "site/links.html").write_text("".join(links))
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    with Mirror(tmp_path / "site") as mirror:
        settings = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": f"{mirror.url}/links.html"}
        for name, value in settings.items():
            monkeypatch.setenv(f"PIP_{name}", value)
        monkeypatch.setenv("FLODL_HOME", str(tmp_path))
        wheelhouses, target = (
            Wheelhouses(Cluster(tmp_path / "file"), print),
            Target("linux", "x86_64", "3.11"),
        )

        made = [wheelhouses.for_host(target, ScriptNeeds(None, ("numpy", own))) for own in ("one", "two")]

    names = [sorted(wheel.name.partition("-")[0] for wheel in wheelhouse.wheels) for wheelhouse in made]
    assert names == [["numpy", "one", "uv"], ["numpy", "two", "uv"]]
    asked = sorted(path.partition("-")[0] for path, _ in mirror.requests if path.endswith(".whl"))
    assert asked == ["/numpy", "/one", "/two", "/uv"]


def test_a_missing_wheel_is_named_and_nothing_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path))
    make_wheel(tmp_path / "source", "uv", "0.12")
    wheelhouses = Wheelhouses(Cluster(tmp_path / "file", supply=Supply(wheels=tmp_path / "source")), print)

    with pytest.raises(Refusal, match=f"No wheel of torch=={TORCH}"):
        wheelhouses.for_host(Target("linux", "x86_64"), Needs("cpu"))

    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("machine", "libc"), [("armv7l", "2.36"), ("x86_64", "2.17"), ("x86_64", None)])
def test_a_platform_without_torch_is_refused(machine, libc):
    with pytest.raises(Refusal, match=r"(?s)old-box.*unsupported-platform"):
        Target.of_host("old-box", {"os": "linux", "machine": machine, "libc": libc, "python": "3.9.2"})


def test_a_pipeline_gets_a_python_that_transformers_runs_on():
    assert Needs(None).pythons[0] == Needs("cpu").pythons[0] == "3.11"
    assert Needs(None, text=False).pythons[0] == ScriptNeeds("cpu", ("numpy",)).pythons[0] == "3.10"


def test_hosts_get_what_the_runtime_extra_lists():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert sorted(project["optional-dependencies"]["runtime"]) == sorted(
        [*Needs("cpu").requirements, f"torch=={TORCH}"]
    )


def test_the_agent_imports_only_the_standard_library(tmp_path):
    app = tmp_path / "app.pyz"
    app.write_bytes(b"".join(pack((), {}).parts))
    load = f"import sys; sys.path.insert(0, {str(app)!r}); import flodl_modules.module_utils.main"
    assert subprocess.run([sys.executable, "-IS", "-c", load], check=False).returncode == 0


def test_a_program_is_given_up_on_for_silence_not_for_its_length():
    chatty = commands.run(["sh", "-c", "for i in 1 2 3 4 5 6; do echo $i; sleep 0.4; done"], stall=2)
    assert (chatty.ok, chatty.output.split()) == (True, list("123456"))
    with pytest.raises(Refusal, match=r"(?s)stalled.*last words"):
        commands.run(["sh", "-c", "echo last words; exec sleep 30"], stall=2)
