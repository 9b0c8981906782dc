"""Which build of torch each host gets, and that pip finds it with its Triton among the files in `index`."""

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import quote

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from flodl_deploy.supply import wheels
from flodl_deploy.supply.requirements import Needs, ScriptNeeds, build_for
from flodl_deploy.supply.target import Target
from flodl_deploy.supply.torch_releases import TorchRelease
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.install import environment
from flodl_modules.module_utils.system.gpus.gpu import Gpu
from flodl_modules.module_utils.system.torch_builds import BUILDS, drives
from flodl_modules.module_utils.system.variants import coverage, covering

from .test_supply import make_wheel

DRIVERS = ["470.256.02", "535.247.01", "550.163.01", "570.172.08", "575.64.05", "580.95.05", "595.58.03"]
# `-` is a refusal, and `.` a driver that is older than the card.
NVIDIA = """
    K80          x86_64   37  -  .      .      .      .      .      .
    M60          x86_64   52  -  cu126  cu126  cu126  cu126  cu126  .
    P40          x86_64   61  -  cu126  cu126  cu126  cu126  cu126  .
    V100         x86_64   70  -  cu126  cu126  cu126  cu126  cu126  .
    T4           x86_64   75  -  cu126  cu126  cu126  cu126  cu130  cu130
    A100         x86_64   80  -  cu126  cu126  cu126  cu126  cu130  cu130
    A10          x86_64   86  -  cu126  cu126  cu126  cu126  cu130  cu130
    L4           x86_64   89  .  cu126  cu126  cu126  cu126  cu130  cu130
    H100         x86_64   90  .  cu126  cu126  cu126  cu126  cu130  cu130
    B200         x86_64  100  .  .      .      cu129  cu129  cu130  cu130
    B300         x86_64  103  .  .      .      .      cu129  cu130  cu130
    RTX-5090     x86_64  120  .  .      .      cu129  cu129  cu130  cu130
    Xavier       aarch64  72  -  .      .      .      .      .      .
    T4G          aarch64  75  -  -      -      -      -      -      -
    A100         aarch64  80  -  cu126  cu126  cu126  cu126  cu130  cu130
    Orin         aarch64  87  .  -      -      -      -      -      -
    GH200        aarch64  90  .  cu126  cu126  cu126  cu126  cu130  cu130
    GB200        aarch64 100  .  .      .      cu129  cu129  cu130  cu130
    Thor         aarch64 110  .  .      .      .      .      cu130  cu130
    GB10         aarch64 121  .  .      .      .      .      cu130  cu130
"""
ROCM = ["908", "90a", "942", "950", "1030", "1100", "1101", "1102", "1150", "1151", "1200", "1201"]
CASES = [
    (Gpu(0, name, "nvidia", f"sm_{capability}", 0, driver=driver, machine=machine), build)
    for name, machine, capability, *builds in map(str.split, NVIDIA.strip().splitlines())
    for driver, build in zip(DRIVERS, builds, strict=True)
    if build != "."
]
CASES += [
    (Gpu(0, "card", vendor, arch, 0, machine=machine), build)
    for vendor, archs, machine, build in [
        ("amd", [f"gfx{name}" for name in ROCM], "x86_64", "rocm7.2"),
        ("amd", ["gfx803", "gfx900", "gfx906", "gfx1010", "gfx1031", "gfx1036", "gfx1103"], "x86_64", "-"),
        ("amd", ["gfx942"], "aarch64", "-"),
        ("intel", ["0xe20b"], "x86_64", "xpu"),
        ("intel", ["0xe20b"], "aarch64", "-"),
        ("apple", ["apple-m4"], "arm64", "mps"),
    ]
    for arch in archs
]
KITS = sorted({(gpu.machine, build) for gpu, build in CASES if build != "-"})
TRITONS = {"cpu": [], "mps": [], "rocm7.2": ["triton_rocm"], "xpu": ["triton_xpu"]}


def chosen(*gpus):
    try:
        return build_for("a", [gpu.to_json() for gpu in gpus])
    except Refusal as refusal:
        assert refusal.findings[0].code == "no-torch-build"
        return "-"


def test_each_card_driver_and_platform_gets_its_build():
    assert [(gpu, build, chosen(gpu)) for gpu, build in CASES if chosen(gpu) != build] == []


def test_the_cuda_builds_cover_what_torch_itself_says_of_them():
    from torch.cuda import DEVICE_REQUIREMENT, PYTORCH_RELEASES_CODE_CC

    for build in (one for one in BUILDS.values() if one.cuda):
        for machine, kernels in PYTORCH_RELEASES_CODE_CC[build.cuda].items():
            for capability in set(DEVICE_REQUIREMENT) - {101}:  # Thor's number before CUDA 13
                gpu = {"vendor": "nvidia", "arch": f"sm_{capability}", "machine": machine}
                covered = any(capability in DEVICE_REQUIREMENT[one] for one in kernels)
                assert drives(build, gpu) == covered, (build.cuda, gpu)


@pytest.mark.parametrize(
    ("gpu", "fix"),
    [
        (Gpu(0, "L4", "nvidia", "sm_89", 0, driver="520.61.05"), "Upgrade the driver"),
        (Gpu(0, "T4G", "nvidia", "sm_75", 0, machine="aarch64"), "no kernels for sm_75"),
        (Gpu(0, "RX 6700", "amd", "gfx1031", 0, machine="x86_64"), "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
    ],
)
def test_a_refusal_says_what_would_help(gpu, fix):
    with pytest.raises(Refusal, match=fix):
        build_for("a", [gpu.to_json()])


def test_an_override_of_the_arch_counts():
    assert chosen(Gpu(0, "", "amd", "gfx1031", 0, runs_as="gfx1030", machine="x86_64")) == "rocm7.2"


@pytest.mark.parametrize(("vendor", "arch"), [("amd", "gfx900"), ("amd", "gfx906"), ("nvidia", "sm_87")])
def test_no_libtorch_download_covers_vega_or_orin(vendor, arch):
    assert not any(covering([Gpu(0, "", vendor, arch, 0)], machine) for machine in ("x86_64", "aarch64"))


def test_environments_keep_the_names_that_hosts_already_have():
    names = [ScriptNeeds(build, ("numpy",)).name for build in ("cpu", "cu126", "cu130")]
    assert names == ["script-cpu-cf811be0", "script-cu126-7ae473bc", "script-cu130-f935d19e"]


def lines_of(name):
    lines = (Path(__file__).parent / "index" / name).read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


RELEASES = {}
for versions, name, machines, pypi, kernels in map(str.split, lines_of("releases.txt")):
    for version in versions.split(","):
        RELEASES.setdefault(version, {})[name] = machines.split(","), pypi == "pypi", kernels


@pytest.mark.parametrize("version", RELEASES)
def test_every_release_gives_a_card_only_a_build_that_exists_and_has_its_kernels(version):
    release, listed = TorchRelease(version), RELEASES[version]

    def fits(name, gpu):
        machines, _, kernels = listed[name]
        if name.startswith("cu") and gpu.machine == "x86_64" and not coverage(kernels, gpu):
            return False
        return gpu.machine in machines

    assert set(release.builds) - {"cpu", "mps"} == set(listed) - {"rocm7.14"}
    assert listed[release.on_pypi(Target("linux", "x86_64"))][1]
    for gpu in (gpu for gpu, _ in CASES if gpu.vendor != "apple"):
        for preferred in listed:
            with contextlib.suppress(Refusal):
                assert fits(release.choose(None, [gpu.to_json()], [preferred]), gpu), (gpu, preferred)


@pytest.mark.parametrize(
    ("asked", "card", "torch"),
    [
        ("==2.8.0", ("sm_90", "570.172.08", "aarch64"), "2.8.0+cu129"),
        ("==2.7.1", ("sm_90", "570.172.08", "aarch64"), "2.7.1+cu128"),
        ("<2.13", ("sm_100", "570.172.08", "x86_64"), "2.12.1+cu129"),
        (">2.13", ("sm_70", "580.95.05", "x86_64"), "2.14.1+cu126"),
        ("==2.16.0", ("sm_90", "580.95.05", "x86_64"), "2.16.0+cu132"),
    ],
)
def test_another_release_has_builds_of_its_own(asked, card, torch):
    arch, driver, machine = card
    gpus = [Gpu(0, "", "nvidia", arch, 0, driver=driver, machine=machine).to_json()]

    needs = ScriptNeeds.of(None, [f"torch{asked}"], Target("linux", machine, "3.10"), gpus=gpus)

    assert needs.torch[0] == f"torch=={torch}" and ("3.10" in needs.pythons) == (asked != "==2.16.0")


def publish(index, file, requires=()):
    """Add an empty wheel of that name to an index that pip reads from a folder."""
    name, version, tag = file.removesuffix(".whl").split("-", 2)
    folder = index / name.replace("_", "-")
    index.mkdir(exist_ok=True)
    make_wheel(folder, name, version, requires, tag)
    with (folder / "index.html").open("a") as page:
        page.write(f'<a href="{quote(file)}">{file}</a>\n')


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site, requires = tmp_path_factory.mktemp("site"), lines_of("requires.txt")
    for file in lines_of("pypi.txt"):
        publish(site / "pypi", file, requires if file.startswith("torch") else ())
    for need in (one for one in map(Requirement, requires) if one.name != "triton"):
        version = max((one.version for one in need.specifier if one.operator != "<"), default="1")
        tags = ["py3-none-any"]
        if need.name.startswith("nvidia"):
            tags = [f"py3-none-manylinux_2_27_{machine}" for machine in ("x86_64", "aarch64")]
        for tag in tags:
            publish(site / "pypi", f"{need.name.replace('-', '_')}-{version}-{tag}.whl")
    for line in lines_of("pytorch.txt"):
        if section := re.fullmatch(r"\[(.+)]", line):
            build = section[1]
        else:
            file, *requires = line.removeprefix("?").split()
            publish(site / build, file, requires)
    return site


@pytest.fixture
def gather(site, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{site.as_uri()}/pypi")
    monkeypatch.setattr(wheels, "PYTORCH_INDEX", f"{site.as_uri()}/")

    def gather(machine, torch, own_index=None):
        if own_index:
            monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{site.as_uri()}/{own_index}")
        target = Target("darwin" if machine == "arm64" else "linux", machine, "3.12")
        wheels.WheelDownloader(target, None, 120, print).gather(tmp_path, [], torch)
        return {file.name.partition("-")[0]: file.name for file in tmp_path.glob("*.whl")}

    return gather


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "build"), [*KITS, ("aarch64", "cpu")])
def test_pip_finds_the_build_and_its_triton(gather, machine, build):
    # To save a run of pip, all but AMD's come from an index that the user has configured.
    found = gather(machine, Needs(build).torch[0], None if build in ("rocm7.2", "mps") else build)

    assert parse_wheel_filename(found["torch"])[1].local == (None if build == "mps" else build)
    assert [name for name in found if name.startswith("triton")] == TRITONS.get(build, ["triton"])
    assert all(file.endswith((f"{machine}.whl", "-any.whl")) for file in found.values())


def test_the_fallback_for_cu130_is_pypis_build_although_a_cpu_build_is_on_offer(gather):
    found = gather("x86_64", Needs("cu130").torch[1], "cpu")

    assert found["torch"].startswith("torch-2.13.0-cp312") and {"triton", "nvidia_nccl_cu13"} <= set(found)


@pytest.mark.parametrize(
    ("version", "whole"), [("2.13.0+cpu", False), ("2.13.0+cu130", True), ("2.13.0", True)]
)
def test_a_cu130_environment_with_a_cpu_build_is_built_again(tmp_path, version, whole):
    folder = tmp_path / Needs("cu130").name
    (folder / f"lib/python3.11/site-packages/torch-{version}.dist-info").mkdir(parents=True)
    (folder / "bin").mkdir()
    (folder / "bin/python").touch()
    environment._mark(folder, python=str((folder / "bin/python").resolve()), standalone=None)

    assert environment.is_built(folder) == whole
