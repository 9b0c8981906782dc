"""What `Launcher` hands to CUDA's driver, as seen by a stand-in that is built against the real cuda.h."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .rig import ROOT

triton = pytest.importorskip("triton", reason="Triton is for Linux only")
pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in needs a C compiler"),
    pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="torch may load a real driver"),
]
STREAM = 0x7F12_3456_7800  # wider than a C int

# It prints each launch. Like the real driver, it takes the number and sizes of the arguments from the cubin.
DRIVER = r"""
#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PARAMETER_RECORD = 0x17, SIZED_RECORD = 4 };
struct CUfunc_st { int shared, count, sizes[32]; };

CUresult cuDriverGetVersion(int *version) {
    *version = atoi(getenv("DRIVER_VERSION"));
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
    *module = (CUmodule)image;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    const char *image = (const char *)module;
    const Elf64_Ehdr *elf = (const void *)image;
    const Elf64_Shdr *sections = (const void *)(image + elf->e_shoff);
    for (const Elf64_Shdr *section = sections; section < sections + elf->e_shnum; section++) {
        const char *title = image + sections[elf->e_shstrndx].sh_offset + section->sh_name;
        if (strncmp(title, ".nv.info.", 9) || strcmp(title + 9, name)) continue;
        CUfunction found = *function = calloc(1, sizeof *found);
        found->shared = 48 << 10;
        const uint16_t *at = (const void *)(image + section->sh_offset), *end = at + section->sh_size / 2;
        for (; at < end; at += 2 + ((at[0] & 255) == SIZED_RECORD) * at[1] / 2)
            if (at[0] >> 8 == PARAMETER_RECORD) found->count++, found->sizes[at[4]] = at[7] >> 2;
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->shared = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
    if (extra || c->gridDimY > 65535 || c->sharedMemBytes > function->shared) return CUDA_ERROR_INVALID_VALUE;
    int early = 0;
    for (const CUlaunchAttribute *one = c->attrs; one < c->attrs + c->numAttrs; one++) {
        if (one->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) return CUDA_ERROR_INVALID_VALUE;
        early = one->value.programmaticStreamSerializationAllowed;
    }
    printf("{\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], ",
           c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ);
    printf("\"shared\": %u, \"stream\": %lu, \"early\": %d, \"arguments\": \"",
           c->sharedMemBytes, (unsigned long)c->hStream, early);
    for (int index = 0; index < function->count; index++)
        for (int byte = 0; byte < function->sizes[index]; byte++)
            printf("%02x", ((unsigned char *)arguments[index])[byte]);
    puts("\"}");
    fflush(stdout);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b,
                        unsigned c, unsigned shared, CUstream stream, void **arguments, void **extra) {
    return cuLaunchKernelEx(&(CUlaunchConfig){x, y, z, a, b, c, shared, stream}, function, arguments, extra);
}
"""

# After each launch it prints what the driver should have got, or the error.
LAUNCHES = """
import json
import os
import sys
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from flodl_runtime.stage.gpu.launch import Launcher, await_previous


@triton.jit
def product(source, shift, target, gain, width, size: tl.constexpr, early: tl.constexpr):
    await_previous(early)
    m, n, k = tl.arange(0, size)[:, None], tl.arange(0, 2 * size), tl.arange(0, 4 * size)
    a, b = tl.load(source + m * width + k), tl.load(source + shift + k[:, None] * width + n)
    tl.store(target + m * width + n, tl.dot(a, b) * gain)


built = []
triton.knobs.compilation.listener = lambda metadata, **_: built.append(metadata)
torch._C._cuda_getCurrentRawStream = {1: int(sys.argv[1])}.get
source, target = torch.zeros(16, dtype=torch.bfloat16), torch.zeros(16)
for major, os.environ["DRIVER_VERSION"] in ((9, "12030"), (8, "12030"), (9, "12020")):
    card = SimpleNamespace(major=major, minor=0, multi_processor_count=4, shared_memory_per_block_optin=10**5)
    torch.cuda.get_device_properties = lambda device: card
    launch = Launcher(torch.device("cuda", 1))
    for grid in ((70000, 5, 3), (1, 65536, 1)):
        try:
            launch(product, grid, source, -7, target, 1.5, 1 << 30, warps=8, size=64)
            print(json.dumps([built[-1]["shared"], source.data_ptr(), target.data_ptr()]), flush=True)
        except RuntimeError as error:
            print(json.dumps(str(error)), flush=True)
"""


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """For each target: what the driver got, what the caller had, and the error of a refused launch."""
    folder, headers = (
        tmp_path_factory.mktemp("driver"),
        Path(triton.__file__).parent / "backends/nvidia/include",
    )
    command = ["cc", "-shared", "-fPIC", "-I", headers, "-o", folder / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    (folder / "launches.py").write_text(LAUNCHES)  # Triton reads a kernel's source from its file
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder / "cache")}
    env |= {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, folder / "launches.py", str(STREAM)]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    lines = list(map(json.loads, ended.stdout.splitlines()))
    assert len(lines) == 9, lines
    return {"sm_90": lines[:3], "sm_80": lines[3:6], "sm_90 on driver 535": lines[6:]}


@pytest.mark.parametrize(("arch", "early"), [("sm_90", 1), ("sm_80", 0), ("sm_90 on driver 535", 0)])
def test_the_driver_gets_a_launch_as_it_was_asked_for(printed, arch, early):
    got, (shared, source, target), _ = printed[arch]
    assert shared > 48 << 10, "the kernel must need more than a launch gets unasked"
    assert got == {
        "grid": [70000, 5, 3],
        "block": [8 * 32, 1, 1],
        "shared": shared,
        "stream": STREAM,
        "early": early,
        "arguments": struct.pack("=QiQfiQQ", source, -7, target, 1.5, 1 << 30, 0, 0).hex(),
    }


@pytest.mark.parametrize(("arch", "call"), [("sm_90", "cuLaunchKernelEx"), ("sm_80", "cuLaunchKernel")])
def test_a_launch_that_the_driver_refuses_raises(printed, arch, call):
    assert printed[arch][2].startswith(f"{call} failed with error 1")
