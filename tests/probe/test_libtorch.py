import shutil

import pytest

from flodl_modules.module_utils.system.gpus.gpu import Gpu
from flodl_modules.module_utils.system.variants import coverage
from tests.libtorch.archive import real_libtorch

from .support import CU126, CU128, codes, compile_library, compile_nccl, smi_row, told

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("archs", "arch", "way"),
    [
        ("8.0", "sm_89", "native"),
        ("8.6", "sm_80", None),
        ("9.0", "sm_120", None),
        ("9.0+PTX", "sm_120", "ptx"),
        ("9.0+PTX", "sm_89", None),
        ("6.1;12.0", "sm_121", "native"),
        ("sm_90a", "sm_90", "native"),
        ("10.0a", "sm_103", None),
        ("9.0a+PTX", "sm_100", None),
        ("sm_80 compute_80", "sm_90", "ptx"),
        ("cpu", "sm_86", None),
        ("gfx90a:xnack-,gfx942", "gfx90a", "native"),
        ("gfx1030", "gfx1031", None),
    ],
)
def test_sass_runs_within_a_major_and_ptx_on_anything_later(archs, arch, way):
    assert coverage(archs, Gpu(0, "", "amd" if "gfx" in arch else "nvidia", arch, 0)) == way


def test_the_real_library_loads_and_has_flodls_fields(machine):
    machine.nvidia(smi_row())
    machine.libtorch("cu128", CU128, "12.8")

    report = machine.probe()

    flodls = {
        "path": "precompiled/cu128",
        "valid_dir": True,
        "torch": "2.10.0",
        "cuda": "12.8",
        "archs": CU128,
    }
    assert report["libtorch"].items() >= flodls.items()
    assert report["libtorch"]["archs_match"] == [{"gpu": 0, "covered": True}]
    assert report["ready"]


def test_f7_capability_12_on_cu126_is_red_and_names_cu128(machine):
    machine.nvidia(smi_row(cap="12.0"))
    machine.libtorch("cu126", CU126, "12.6")

    report = machine.probe()

    assert codes(report) == ["libtorch-gpu-not-covered"]
    assert "Use cu128" in report["issues"][0]
    assert report["libtorch"]["archs_match"] == [{"gpu": 0, "covered": False}]


def test_f8_auto_means_cu126_for_pascal_and_nothing_beside_blackwell(machine):
    pascal = smi_row(0, cap="6.1", driver="580.65.06")
    machine.nvidia(pascal)
    assert "means cu126" in told(machine.probe(libtorch_wanted="auto"), "libtorch-not-wanted")

    machine.nvidia(pascal, smi_row(1, cap="12.0", driver="580.65.06"))
    text = told(machine.probe(libtorch_wanted="auto"), "libtorch-gpu-not-covered")
    assert "No build covers both" in text
    assert '--archs "6.1;12.0"' in text


def test_f9_an_old_driver_is_refused_before_anything_is_installed(machine):
    machine.nvidia(smi_row(driver="470.86"))

    text = told(machine.probe(libtorch_wanted="cu126"), "driver-too-old")

    assert "470.86" in text
    assert "525.60.13" in text


@pytest.mark.parametrize(("cap", "errors"), [("8.6", []), ("9.0", ["driver-too-old"])])
def test_only_ptx_needs_a_driver_as_new_as_the_toolkit(machine, cap, errors):
    machine.nvidia(smi_row(cap=cap, driver="535.104.05"))
    machine.libtorch("sm86", "8.6+PTX", "12.8")

    assert codes(machine.probe()) == errors


def test_a_gpu_that_is_not_offered_need_not_be_covered(machine):
    machine.nvidia(smi_row(0, cap="6.1"), smi_row(1))
    machine.libtorch("cu128", CU128, "12.8")

    assert codes(machine.probe()) == ["libtorch-gpu-not-covered"]
    assert machine.probe(devices=[1])["ready"]


def test_the_compilers_list_wins_over_the_arch_file_and_that_over_the_table(machine):
    machine.nvidia(smi_row(cap="10.0"))
    folder = machine.libtorch("cu128", None, "12.8")
    assert (codes(machine.probe()), codes(machine.probe(), "warning")) == (["libtorch-archs-unknown"], [])

    (folder / ".arch").write_text(f"archs={CU128}\r\n")
    assert codes(machine.probe()) == ["libtorch-gpu-not-covered"]

    flags = '#define NVCC_FLAGS_EXTRA "-gencode;arch=compute_100,code=sm_100"\n'
    machine.write(folder / "include/ATen/cuda/CUDAConfig.h", flags)
    assert machine.probe()["ready"]

    (folder / ".arch").unlink()
    assert codes(machine.probe()) == ["libtorch-archs-unknown"]


def test_a_build_of_unknown_archs_is_red(machine):
    machine.libtorch("mine", None)

    assert codes(machine.probe(cpu=True)) == ["libtorch-archs-unknown"]


def test_a_cpu_build_beside_a_gpu_is_red_unless_that_was_asked_for(machine):
    machine.nvidia(smi_row())
    machine.libtorch()

    assert codes(machine.probe()) == ["libtorch-gpu-not-covered"]
    assert machine.probe(cpu=True)["ready"]
    assert machine.probe(libtorch_wanted="cpu")["ready"]


def test_the_path_may_be_a_variant_a_pointer_or_its_folder(machine):
    folder = machine.libtorch()
    top = folder.parents[1]
    machine.write(top / ".active.old", "precompiled/gone\n")

    def found(path, **env):
        report = machine.probe(env, cpu=True, libtorch_path=str(path))
        return report["libtorch"] and report["libtorch"]["path"], codes(report)

    assert found(folder) == (str(folder), [])
    assert found(top) == found(top / ".active") == ("precompiled/cpu", [])
    assert found(top, FDL_LIBTORCH_CASE="old") == ("precompiled/gone", ["libtorch-invalid"])
    assert found(top, FDL_LIBTORCH_CASE="none") == found(top / "nowhere") == (None, ["libtorch-missing"])


def test_a_project_above_the_working_folder_replaces_the_flodl_home(machine):
    machine.libtorch()
    machine.write("project/Cargo.toml", 'flodl = "0.8"')

    report = machine.probe(cpu=True, cwd=str(machine.root / "project/src"))

    assert "project/libtorch/.active" in told(report, "libtorch-missing")


@pytest.fixture
def lib(machine):
    """The real library's folder as links, so that a test can take one file away."""
    lib = machine.libtorch() / "lib"
    lib.unlink()
    lib.mkdir()
    for file in (real_libtorch() / "lib").glob("*.so*"):
        (lib / file.name).symlink_to(file)
    return lib


def test_a_library_that_lacks_a_part_does_not_load(machine, lib):
    (lib / "libc10.so").unlink()

    assert "libc10.so => not found" in told(machine.probe(cpu=True), "libtorch-unloadable")


def test_a_library_cut_short_does_not_load(machine, lib):
    (lib / "libtorch_cpu.so").unlink()
    with (real_libtorch() / "lib/libtorch_cpu.so").open("rb") as whole:
        (lib / "libtorch_cpu.so").write_bytes(whole.read(1 << 20))

    assert "cut short" in told(machine.probe(cpu=True), "libtorch-unloadable")


@pytest.mark.parametrize("with_ldd", [True, False])
def test_a_library_built_for_a_newer_glibc_is_named_as_such(machine, lib, with_ldd):
    versions = machine.write("future/versions", "GLIBC_2.99 { global: future; };")
    flags = (f"-Wl,--version-script={versions},-soname,libm.so.6",)
    libm = compile_library(machine.root / "future/libm.so.6", "void future(void) {}", *flags)
    shutil.rmtree(lib)
    compile_library(lib / "libtorch.so", "void future(void); void use(void) { future(); }", libm)
    if not with_ldd:
        (machine.root / "bin/ldd").unlink()

    assert "GLIBC_2.99" in told(machine.probe(cpu=True), "libtorch-glibc")


def test_f16_nccl_is_the_one_that_the_job_would_load_by_its_own_word(machine, lib):
    machine.nvidia(smi_row())
    compile_nccl(machine.root / "usr/local/lib/libnccl.so.2", 21903)
    first = compile_nccl(machine.root / "mine/libnccl.so.2.99.9", 22005)
    env = {"LD_LIBRARY_PATH": str(first.parent)}

    assert machine.probe(env, docker=None)["nccl"] == {
        "library_path": str(first),
        "count": 2,
        "version": "2.20.5",
    }

    compile_nccl(lib / "libnccl-0a1b2c3d.so.2", 2708)
    assert machine.probe(env, docker=None)["nccl"]["version"] == "2.7.8"


def test_nccl_is_needed_beside_an_nvidia_gpu_and_not_with_docker(machine):
    machine.nvidia(smi_row())
    machine.libtorch("cu128", CU128, "12.8")

    assert codes(machine.probe(docker=None)) == ["nccl-missing"]
    assert machine.probe(docker=None, cpu=True)["ready"]
    assert machine.probe(docker="cuda")["nccl"] == {"via_docker": "cuda"}

    machine.write("usr/local/lib/libnccl.so.2", "not a library")
    assert codes(machine.probe(docker=None)) == ["nccl-unloadable"]


def test_missing_headers_come_with_both_package_commands(machine):
    machine.libtorch("cu128", CU128, "12.8")
    machine.tool("c++", 'PATH=/usr/bin:/bin exec c++ -nostdinc "$@"')
    for name in ("cuda_runtime.h", "crt/host_config.h", "cublas_v2.h", "cusolverDn.h", "cusparse.h"):
        machine.write(f"usr/local/cuda/include/{name}")

    report = machine.probe(cpu=True, headers="warning")

    assert report["ready"]
    assert "`sudo apt install libnccl-dev` or `sudo dnf install libnccl-devel`" in report["warnings"][0]

    env = {"CPATH": str(machine.write("elsewhere/nccl.h").parent)}
    assert not machine.probe(env, cpu=True, headers="warning")["warnings"]
