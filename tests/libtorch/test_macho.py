"""Relinking libomp, on signed macOS libraries that Zig's linker makes."""

import hashlib
import struct
import subprocess
import sys

from flodl_modules.module_utils.libtorch.macho import relink_libomp

BUILT_AT = "/opt/llvm-openmp/lib/libomp.dylib"


def link(library, name, source, *needs):
    library.with_suffix(".s").write_text(source)
    command = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos", "-shared", "-nostdlib"]
    command += [f"-Wl,-install_name,{name}", "-o", library, library.with_suffix(".s"), *needs]
    subprocess.run(command, check=True)


def is_signed(image):
    """Whether its code directory has the hash of each of its pages."""
    directory = image.rindex(b"\xfa\xde\x0c\x02")
    hashes, _, _, pages, limit, _, _, _, bits = struct.unpack_from(">5I4B", image, directory + 16)
    due = (image[start : min(start + (1 << bits), limit)] for start in range(0, pages << bits, 1 << bits))
    return image[directory + hashes :].startswith(b"".join(hashlib.sha256(page).digest() for page in due))


def test_libtorch_finds_the_libomp_beside_it_and_both_keep_a_valid_signature(tmp_path):
    omp, cpu = tmp_path / "libomp.dylib", tmp_path / "libtorch_cpu.dylib"
    link(omp, BUILT_AT, ".globl _omp\n_omp: ret\n")
    link(cpu, "@rpath/libtorch_cpu.dylib", ".globl _cpu\n_cpu: b _omp\n", omp)
    (tmp_path / "empty.dylib").touch()
    assert all(BUILT_AT.encode() in one.read_bytes() and is_signed(one.read_bytes()) for one in (omp, cpu))

    relink_libomp(tmp_path)

    assert b"@loader_path/libomp.dylib\0" in cpu.read_bytes() and b"@rpath/libomp.dylib\0" in omp.read_bytes()
    assert all(
        BUILT_AT.encode() not in one.read_bytes() and is_signed(one.read_bytes()) for one in (omp, cpu)
    )
