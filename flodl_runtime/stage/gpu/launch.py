"""Compiles Triton's kernels, and launches them through the GPU's own driver.

Triton's launcher is C that it builds at run time, and hosts have neither a compiler nor Python's headers.
Its compiler needs neither. A kernel's constants are keywords here, and its other arguments positional.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, Structure, byref, c_float, c_int, c_uint, c_void_p
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Argument = Tensor | int | float
Kind = tuple[str, bool]  # Triton's name for an argument's type, and whether it is a multiple of 16

_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.uint32: "*u32",
    torch.uint8: "*u8",
}
_MAX_DYNAMIC_SHARED_BYTES, _PROGRAMMATIC_STREAM_SERIALIZATION = 8, 6  # of CUDA's enumerations
_DEFAULT_SHARED_BYTES = 48 << 10
_EARLY_IN_GRAPHS = 12030  # the first version of CUDA's driver whose graphs can start a kernel early
_OUT_OF_MEMORY = 2  # the error's number in both drivers


@triton.jit
def await_previous(early: tl.constexpr) -> None:
    """Every kernel calls this before it touches anything but weights. It also lets the next one start."""
    if early:
        gdc_wait()
        gdc_launch_dependents()


def starts_early(target: GPUTarget) -> bool:
    """Whether a kernel can be set up while the one before it still runs."""
    return bool(target.backend == "cuda" and target.arch >= 90)


def kind_of(name: str, value: Argument) -> Kind:
    if isinstance(value, Tensor):
        return _POINTERS[value.dtype], value.data_ptr() % 16 == 0
    if isinstance(value, float):
        return "fp32", False
    return "i32", name in ("width", "columns", "padded") and value % 16 == 0


def compile_for(
    target: GPUTarget, kernel: Any, kinds: tuple[Kind, ...], warps: int, stages: int, **constants: Any
) -> Any:
    """A kernel's code for a target. Triton keeps it on the disk, in TRITON_CACHE_DIR."""
    constants["early"] = starts_early(target)
    types = {name: kind for name, (kind, _) in zip(kernel.arg_names, kinds, strict=False)}
    hints = {(index,): [["tt.divisibility", 16]] for index, (_, even) in enumerate(kinds) if even}
    source = ASTSource(
        kernel, types | dict.fromkeys(kernel.arg_names[len(kinds) :], "constexpr"), constants, hints
    )
    return triton.compile(source, target, {"num_warps": warps, "num_stages": stages})


class _Attribute(Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", c_int * 16))


class _Configuration(Structure):
    _fields_ = (
        ("shape", c_uint * 7),  # the grid, the block, and the bytes of shared memory
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("count", c_uint),
    )


class Launcher:
    """Runs kernels on one GPU, on torch's current stream. That GPU must be torch's current one."""

    def __init__(self, device: torch.device) -> None:
        card: Any = torch.cuda.get_device_properties(device)
        self.device, self.processors = device, int(card.multi_processor_count)
        self.is_amd = bool(torch.version.hip)
        if self.is_amd:
            self._target = GPUTarget("hip", card.gcnArchName.partition(":")[0], card.warp_size)
            self._prefix, self._shared = "hip", card.shared_memory_per_block
        else:
            self._target = GPUTarget("cuda", 10 * card.major + card.minor, 32)
            self._prefix, self._shared = "cu", card.shared_memory_per_block_optin
            if card.major in (10, 12) and str(torch.version.cuda).startswith("12."):
                # Triton's assembler for Blackwell is CUDA 13's, whose code such a host's driver cannot load.
                triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
        # HIP's library must be the copy that torch has loaded, which its own library leads to.
        self._driver = ctypes.PyDLL(torch._C.__file__ if self.is_amd else "libcuda.so.1")
        self._early = None  # without this attribute, a kernel that could start early starts as any other
        if starts_early(self._target):
            self._call("DriverGetVersion", byref(version := c_int()))
            if version.value >= _EARLY_IN_GRAPHS:
                self._early = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
        self._images: list[bytes] = []  # HIP does not promise to copy the code that it is given
        self._loaded = functools.cache(self._load)

    def __call__(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        *arguments: Argument,
        warps: int = 4,
        stages: int = 3,
        **constants: Any,
    ) -> None:
        kinds = tuple(map(kind_of, kernel.arg_names, arguments))
        function, threads, shared = self._loaded(kernel, kinds, warps, stages, **constants)
        values = [*map(_in_c, arguments), c_void_p(), c_void_p()]  # Triton adds two scratch areas
        places = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape, stream = (*grid, threads, 1, 1, shared), torch._C._cuda_getCurrentRawStream(self.device.index)
        if self._early:
            self._call(
                "LaunchKernelEx", byref(_Configuration(shape, stream, self._early, 1)), function, places, None
            )
        else:
            name = "ModuleLaunchKernel" if self.is_amd else "LaunchKernel"
            self._call(name, function, *shape, c_void_p(stream), places, None)

    def _load(
        self, kernel: Any, kinds: tuple[Kind, ...], warps: int, stages: int, **constants: Any
    ) -> tuple[c_void_p, int, int]:
        for depth in range(stages, 0, -1):
            built = compile_for(self._target, kernel, kinds, warps, depth, **constants)
            if (shared := built.metadata.shared) <= self._shared:
                break
        else:
            raise RuntimeError(
                f"{built.name} needs {shared} bytes of shared memory; the card has {self._shared}"
            )
        module, function = c_void_p(), c_void_p()
        self._images.append(built.kernel)
        self._call("ModuleLoadData", byref(module), built.kernel)
        self._call("ModuleGetFunction", byref(function), module, built.name.encode())
        if shared > _DEFAULT_SHARED_BYTES and not self.is_amd:
            self._call("FuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared)
        return function, warps * self._target.warp_size, shared

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._driver, self._prefix + name)(*arguments):
            meaning = " (out of memory)" if code == _OUT_OF_MEMORY else ""
            raise RuntimeError(f"{self._prefix}{name} failed with error {code}{meaning}")


def _in_c(value: Argument) -> c_void_p | c_float | c_int:
    if isinstance(value, Tensor):
        return c_void_p(value.data_ptr())
    return c_float(value) if isinstance(value, float) else c_int(value)
