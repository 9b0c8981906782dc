"""When a build runs, and what it leaves."""

import os
import shutil
import subprocess

import pytest

from flodl_modules.module_utils.source import last_build, ready_to_run

from .support import c_program, output_of, snapshot

pytestmark = pytest.mark.slow


def test_it_rebuilds_when_the_tree_the_command_or_libtorch_changed_and_only_then(shop):
    first = shop.ensure()
    assert (first.changed, shop.says, first.build.args) == (True, "one", None)

    os.utime(shop.origin / "main.c", (5, 5))
    shop.write({"target/junk": "x", "libtorch/.active": "x"})
    assert not shop.ensure(check=True).changed
    again = shop.ensure()
    assert (again.changed, again.build, shop.builds) == (False, first.build, 1)

    shop.write({"main.c": c_program("two")})
    os.utime(shop.origin / "main.c", (5, 5))  # the same size and time, and older than the binary
    assert (shop.ensure().changes, shop.says) == (["tree"], "two")
    assert shop.ensure("make -s").changes == ["build"]
    last = shop.ensure("make -s", libtorch_identity="second")
    assert (last.changes, last.build.libtorch, shop.builds) == (["libtorch"], "second", 4)
    assert last.build.identity != first.build.identity
    assert len(list((shop.folder / "kept").iterdir())) == 2


def test_it_rebuilds_for_a_variable_that_a_build_may_read(shop):
    build = 'echo "$CFLAGS" >flags; make'
    shop.ensure(build, env={"CFLAGS": "-O1"})
    assert not shop.ensure(build, env={"CFLAGS": "-O1", "NCCL_DEBUG": "INFO", "HF_TOKEN": "new"}).changed
    assert not shop.ensure(build, env={"CFLAGS": "-O1", "DB_PASSWD": "new", "api_key": "new"}).changed

    outcome = shop.ensure(build, env={"CFLAGS": "-O2"})

    assert (outcome.changes, (outcome.build.cwd / "flags").read_text()) == (["env"], "-O2\n")


def test_an_edit_builds_on_the_last_build_and_another_libtorch_starts_from_nothing(shop):
    build = "mkdir -p out; echo >>out/rounds; make"
    shop.write({"old.h": ""})
    shop.ensure(build)
    (shop.origin / "old.h").unlink()

    cwd = shop.ensure(build).build.cwd
    assert (cwd / "out/rounds").read_text() == "\n\n"
    assert not (cwd / "old.h").exists() and not (shop.folder / "work/old.h").exists()
    shop.ensure(build, libtorch_identity="second")
    assert (cwd / "out/rounds").read_text() == "\n"


def test_check_mode_reports_each_drift_and_writes_nothing(shop):
    assert shop.ensure(check=True).changed and not shop.folder.exists()
    shop.ensure()
    before = snapshot(shop.folder)

    assert shop.ensure("make -s", check=True).changes == ["build"]
    assert shop.ensure(libtorch_identity="second", check=True).changes == ["libtorch"]
    (shop.origin / "main.c").chmod(0o755)
    assert shop.ensure(check=True).changes == ["tree"]
    (shop.origin / "main.c").chmod(0o644)
    (shop.origin / "Makefile").unlink()
    assert shop.ensure(check=True).changes == ["tree"]
    assert snapshot(shop.folder) == before


def test_a_failed_build_shows_its_log_and_leaves_the_last_binary_and_its_folder(shop, refused):
    good = shop.ensure().build
    shop.write({"main.c": "int main(void) { return nonsense; }"})

    refusal = refused("build-failed", 1)

    assert "nonsense" in refusal.log and "undeclared" in refusal.log
    shutil.rmtree(shop.origin)
    assert (last_build(shop.folder), shop.says) == (good, "one")
    assert (good.cwd / "main.c").read_text() == c_program("one")
    refused("fetch-failed", 1)
    assert shop.says == "one"


def test_a_running_job_keeps_its_binary_and_what_it_wrote(shop):
    build = "mkdir -p out; cp /bin/cat out/train"
    first = shop.ensure(build).build
    (first.cwd / "out/checkpoint").write_text("epoch 7")
    with subprocess.Popen(
        [first.binary], cwd=first.cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        for libtorch in ("second", "third"):
            last = shop.ensure(build, libtorch_identity=libtorch).build
        assert first.binary.exists()
        assert job.communicate(b"alive")[0] == b"alive"

    assert (last.cwd / "out/checkpoint").read_text() == "epoch 7"
    shop.ensure(build, libtorch_identity="fourth")
    assert not first.binary.exists()


def test_a_running_job_keeps_the_source_files_in_its_folder_and_the_next_gets_the_edit(shop, refused):
    build = "mkdir -p out; cp /bin/cat out/train; cat config.yaml >out/made; test ! -e fail"
    shop.write({"config.yaml": "lr: 1"})
    first = shop.ensure(build).build
    with subprocess.Popen([first.binary], cwd=first.cwd, stdin=subprocess.PIPE):
        shop.write({"config.yaml": "lr: 2"})
        second = shop.ensure(build).build
        assert not shop.ensure(build).changed and not shop.ensure(build, check=True).changed
        shop.write({"config.yaml": "lr: 3", "fail": ""})
        refused("build-failed", 1, build)
        assert [(first.cwd / name).read_text() for name in ("config.yaml", "out/made")] == ["lr: 1"] * 2

    ready_to_run(shop.folder, second)
    assert [(second.cwd / name).read_text() for name in ("config.yaml", "out/made")] == ["lr: 2"] * 2
    assert (second.cwd / "out/train").resolve() == second.binary.resolve()


@pytest.mark.parametrize("rpath", ["'$ORIGIN/../lib'", '"$PWD/lib"'])
def test_a_library_built_with_the_binary_is_kept_with_it(shop, refused, rpath):
    main = "int puts(const char *); char *word(void); int main(void) { return puts(word()) < 0; }"
    shop.write({"main.c": main, "word.c": 'char *word(void) { return "one"; }'})
    build = "mkdir -p lib out; cc -shared -fPIC word.c -o lib/libword.so"
    build += f"; cc main.c -Llib -lword -Wl,-rpath,{rpath} -o out/train; test ! -e fail"
    shop.ensure(build)

    shop.write({"word.c": 'char *word(void) { return "two"; }', "fail": ""})
    refused("build-failed", 1, build)

    assert shop.says == "one"


def test_a_script_finds_the_files_beside_it(shop):
    shop.write({"app/run.sh": '#!/bin/sh\ncat "$(dirname "$0")/made" ../main.c\n'})
    (shop.origin / "app/run.sh").chmod(0o755)

    build = shop.ensure("echo made >made", "run.sh", "app").build

    assert output_of(build) == "made\n" + c_program("one").strip()


def test_the_build_gets_flodls_environment_and_cargos_folder_first(shop, monkeypatch):
    monkeypatch.setenv("HOME", str(shop.root))
    libtorch = {"LIBTORCH_PATH": "/lt", "LD_LIBRARY_PATH": "/lt/lib", "FDL_GPU_FEATURE": ""}
    show = 'echo "$LIBTORCH_PATH $LD_LIBRARY_PATH [${FDL_GPU_FEATURE-unset}] $OWN ${PATH%%:*}" >seen; make'

    build = shop.ensure(show, libtorch_env=libtorch, env={"OWN": "$a b"}).build

    assert (build.cwd / "seen").read_text() == f"/lt /lt/lib [] $a b {shop.root}/.cargo/bin\n"


def test_a_damaged_binary_is_no_last_build_and_is_built_again(shop):
    binary = shop.ensure().build.binary
    binary.write_bytes(binary.read_bytes()[:-1] + b"!")

    assert last_build(shop.folder) is None
    assert shop.ensure().changed and shop.says == "one"


def test_the_last_builds_binary_never_passes_for_a_new_one(shop, refused):
    shop.ensure()
    shop.write({"Makefile": "all:\n\tcc main.c -o renamed\n"})

    assert "out/train" in str(refused("artifact-missing", 2))
    assert shop.says == "one"


def test_a_binary_that_does_not_load_is_refused(shop, refused):
    shop.write({"word.c": "int word;"})
    build = "cc -shared word.c -o libword.so && cc main.c -Wl,--no-as-needed -L. -lword -o train"

    assert "libword.so => not found" in refused("binary-unloadable", 1, build, "train").log
    assert last_build(shop.folder) is None


@pytest.mark.parametrize("cwd", ["absent", "../..", "/tmp"])
def test_a_cwd_outside_the_tree_is_permanent(shop, refused, cwd):
    refused("cwd-missing", 2, cwd=cwd)
    assert shop.builds == 0


def test_a_missing_tool_is_permanent_and_named_with_its_command(refused):
    assert "sudo apt install cmake" in str(refused("program-missing", 2, "PATH=/none; cmake ."))
    assert "sudo apt install rsync" in str(refused("program-missing", 2, env={"PATH": "/none"}))


def test_a_failure_is_permanent_where_toolkit_headers_are_missing(shop, refused):
    if os.path.exists("/usr/include/rccl"):
        pytest.skip("this machine has ROCm's headers")
    refusal = refused("headers-missing", 2, "false", libtorch_env={"FDL_GPU_FEATURE": "rocm"})
    assert "rccl-dev" in refusal.findings[0].fix


def old_and_new_abi(shop, library_abi):
    lib = shop.root / "libtorch/lib"
    lib.mkdir(parents=True)
    header = "#include <string>\nnamespace c10 { int size(const std::string &text); }\n"
    compiler = ["c++", f"-D_GLIBCXX_USE_CXX11_ABI={library_abi}", "-shared", "-fPIC", "-xc++", "-"]
    body = header + "int c10::size(const std::string &text) { return text.size(); }"
    subprocess.run([*compiler, "-o", lib / "libc10.so"], input=body, text=True, check=True)
    shop.write({"main.cpp": header + 'int main() { return c10::size(""); }'})
    return {"LIBTORCH_PATH": str(lib.parent), "LD_LIBRARY_PATH": str(lib)}


@pytest.mark.parametrize(("abi", "has", "uses"), [(0, "pre-cxx11", "cxx11"), (1, "cxx11", "pre-cxx11")])
def test_f23_an_abi_mismatch_is_named_in_one_line(shop, refused, abi, has, uses):
    env = old_and_new_abi(shop, abi)
    build = f'c++ -D_GLIBCXX_USE_CXX11_ABI={1 - abi} main.cpp -L"$LIBTORCH_PATH/lib" -lc10 -o train'

    refusal = refused("abi-mismatch", 1, build, "train", libtorch_env=env)

    line = f"C++ ABI mismatch: {env['LIBTORCH_PATH']} has the {has} ABI, and the build uses the {uses} ABI."
    assert [finding.cause for finding in refusal.findings] == [line]
    assert "undefined reference to `c10::size" in refusal.log


def test_a_forgotten_library_is_not_called_an_abi_mismatch(shop, refused):
    refusal = refused("build-failed", 1, "c++ main.cpp", "a.out", libtorch_env=old_and_new_abi(shop, 1))
    assert "__cxx11" in refusal.log
