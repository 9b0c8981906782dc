"""ggml's C interface through ctypes: the process's one Vulkan device, tensors on it, and graphs.

ggml lists a tensor's dimensions from the innermost, so torch's [rows, columns] is its (columns, rows).
It ends the process where a call is wrong, so callers check first.
"""

from __future__ import annotations

import ctypes as c
import functools
import importlib.util
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.vulkan import LIBRARIES, PACKAGE
from flodl_modules.module_utils.system.gpus.gpu import MIB, Gpu
from flodl_modules.module_utils.system.gpus.vulkan import CHOICE, MASK, SOFTWARE, vulkan_devices
from flodl_modules.module_utils.system.hardware import memory

Node = int  # the address of one of ggml's tensors
TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 26, torch.bfloat16: 30}
SUMS_IN_F32 = 10

# With these ggml takes no 16-bit shortcut in a product of f32. It reads them when it first uses the device.
_EXACT = [f"GGML_VK_DISABLE_{name}" for name in ("F16", "COOPMAT", "COOPMAT2", "INTEGER_DOT_PRODUCT")]
_C_TYPES = {"p": c.c_void_p, "i": c.c_int, "n": c.c_int64, "f": c.c_float, "b": c.c_bool, "s": c.c_char_p}
# Each function's result and arguments. `p` is a pointer, and `n` is int64_t or size_t.
_FUNCTIONS = """
    free:-p tensor_overhead:n graph_overhead_custom:nnb row_size:nin nbytes:np get_type_traits:pi op_desc:sp
    new_tensor:ppiip set_input:-p set_output:-p new_graph_custom:ppnb build_forward_expand:-pp
    graph_n_nodes:ip graph_node:ppi gallocr_new:pp gallocr_free:-p gallocr_reserve:bpp
    gallocr_alloc_graph:bpp backend_alloc_ctx_tensors:ppp backend_buffer_free:-p backend_buffer_get_size:np
    backend_get_default_buffer_type:pp backend_tensor_set:-ppnn backend_tensor_get:-ppnn
    backend_supports_op:bpp backend_graph_compute:ipp backend_vk_init:pn
    backend_free:-p backend_vk_get_device_count:i backend_vk_get_device_memory:-ipp
    add:pppp mul:pppp scale:pppf rms_norm:pppf swiglu_split:pppp mul_mat:pppp mul_mat_set_prec:-pi
    concat:ppppi pad:pppiiii get_rows:pppp set_rows:ppppp reshape_4d:pppnnnn view_2d:pppnnnn
    view_4d:pppnnnnnnnn soft_max:ppp argsort_top_k:pppi sum_rows:ppp div:pppp mul_mat_id:ppppp
    rope_ext:pppppiiiffffff flash_attn_ext:ppppppfff flash_attn_ext_set_prec:-pi
"""


class _InitParams(c.Structure):
    _fields_ = (("size", c.c_size_t), ("memory", c.c_void_p), ("no_alloc", c.c_bool))


class _TypeTraits(c.Structure):
    _fields_ = (("head", c.c_int64 * 5), ("to_float", c.CFUNCTYPE(None, c.c_void_p, c.c_void_p, c.c_int64)))


class _TensorHead(c.Structure):
    _fields_ = (("type", c.c_int), ("buffer", c.c_void_p), ("sizes", c.c_int64 * 4))


def unusable(cause: str) -> Refusal:
    fix = "Check the GPU and its driver with `fdl-deploy probe`, or set the node's device to cpu."
    return refuse("device-missing", f"The node's device is vulkan, but {cause}.", fix, permanent=True)


def unfit(cause: str) -> Refusal:
    """The refusal for a device that cannot run the stage. The plan has left no RAM for torch to do it."""
    fix = "Update the Vulkan driver, give the node another precision or a shorter context, or another device."
    cause = f"{chosen_gpu().name} cannot run this stage through Vulkan: {cause}."
    return refuse("vulkan-unfit", cause, fix, permanent=True)


@functools.cache
def chosen_gpu() -> Gpu:
    """The device that the plan names, or else the first that is offered."""
    try:
        gpus = [gpu for gpu in vulkan_devices(os.environ) if gpu.offered]
    except (OSError, AttributeError) as error:
        raise unusable(f"Vulkan cannot start: {error}") from None
    for gpu in gpus:
        if os.environ.get(CHOICE) in (None, gpu.uuid or str(gpu.index)):
            os.environ[MASK] = str(gpu.index)  # so it is ggml's device 0
            return gpu
    raise unusable("Vulkan lists no such GPU")


@functools.cache
def library() -> Any:
    """ggml's functions, as attributes without the prefix `ggml_`."""
    chosen_gpu()
    package = importlib.util.find_spec(PACKAGE)
    if not (package and package.origin):
        raise unusable("its environment lacks ggml")
    try:
        code: Any = c.CDLL(str(Path(package.origin).with_name(LIBRARIES[-1])))
    except OSError as error:
        raise unusable(f"ggml cannot be loaded: {error}") from None
    for name, _, kinds in (one.partition(":") for one in _FUNCTIONS.split()):
        function = code[f"ggml_{name}"]
        function.restype, function.argtypes = _C_TYPES.get(kinds[0]), [_C_TYPES[kind] for kind in kinds[1:]]
        setattr(code, name, function)
    code.ggml_init.restype, code.ggml_init.argtypes = c.c_void_p, [_InitParams]
    return code


def capacity() -> int:
    """The device's memory that this process holds in tensors or could take."""
    gpu, held = chosen_gpu(), sum(one.nbytes for one in _memories)
    if gpu.unified:
        return min(gpu.vram_mb * MIB, held + (memory(Path("/")) or {}).get("available", 0))
    library().backend_vk_get_device_count()  # which starts ggml's instance
    left, total = c.c_int64(), c.c_int64()
    library().backend_vk_get_device_memory(0, c.byref(left), c.byref(total))
    return min(gpu.vram_mb * MIB, left.value + held)


class Device:
    """ggml's backend for the device. A process's first one decides for all whether they are `exact`."""

    def __init__(self, exact: bool) -> None:
        self.ggml, self.exact = library(), exact
        if exact:
            os.environ.update(dict.fromkeys(_EXACT, "1"))
        self.backend = _new_backend(self)
        self.scratch = Scratch(self)  # for graphs that run once


def _new_backend(owner: object) -> int:
    """ggml's queue of work for the device. Tensors and compiled shaders do not belong to it."""
    backend: int | None = library().backend_vk_init(0)
    if not backend:
        raise unusable("ggml cannot start on it")
    _when_dropped(owner, library().backend_free, backend)
    return backend


def _when_dropped(owner: object, free: Callable[[int], None], address: int) -> None:
    weakref.finalize(owner, free, address).atexit = False


def _context(owner: object, size: int) -> int:
    context: int = library().ggml_init(_InitParams(size, None, True))
    _when_dropped(owner, library().free, context)
    return context


def _new_tensor(context: int, kind: int, sizes: Sequence[int]) -> Node:
    node: Node = library().new_tensor(context, kind, len(sizes), (c.c_int64 * len(sizes))(*sizes))
    return node


def sizes_of(node: Node) -> list[int]:
    return list(_TensorHead.from_address(node).sizes)


def write(node: Node, data: Tensor, offset: int = 0) -> None:
    data = data.contiguous()
    library().backend_tensor_set(node, data.data_ptr(), offset, data.nbytes)


def read(node: Node, into: Tensor, offset: int = 0) -> Tensor:
    library().backend_tensor_get(node, into.data_ptr(), offset, into.nbytes)
    return into


def to_float(kind: int, data: Tensor, columns: int) -> Tensor:
    """Rows of one of ggml's types in f32. The CPU does it, so this can check the device."""
    if kind == TYPES[torch.float32]:
        return data.view(torch.float32)
    wide, traits = torch.empty(len(data), columns), _TypeTraits.from_address(library().get_type_traits(kind))
    traits.to_float(data.data_ptr(), wide.data_ptr(), wide.numel())
    return wide


class Memory:
    """Tensors of one type that stay on the device for as long as this object lives."""

    def __init__(self, device: Device, kind: int, sizes: Sequence[Sequence[int]]) -> None:
        ggml = device.ggml
        context = _context(self, len(sizes) * ggml.tensor_overhead())
        self.nodes = [_new_tensor(context, kind, one) for one in sizes]
        self.nbytes: int = sum(map(ggml.nbytes, self.nodes))
        if not (buffer := ggml.backend_alloc_ctx_tensors(context, device.backend)):
            raise MemoryError(f"the Vulkan device has no room for {self.nbytes} more bytes")
        _when_dropped(self, ggml.backend_buffer_free, buffer)
        _memories.add(self)


_memories: weakref.WeakSet[Memory] = weakref.WeakSet()


class Scratch:
    """The device's memory for the steps of a graph. It serves only the graph that was last placed in it."""

    def __init__(self, device: Device) -> None:
        self.address = device.ggml.gallocr_new(device.ggml.backend_get_default_buffer_type(device.backend))
        _when_dropped(self, device.ggml.gallocr_free, self.address)


class Graph:
    """Up to `size` steps. Each of ggml's operations is a method, which adds it and returns its result."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, ggml = device, device.ggml
        self._context = _context(
            self, size * ggml.tensor_overhead() + ggml.graph_overhead_custom(size, False)
        )
        self._graph = ggml.new_graph_custom(self._context, size, False)
        self._inputs: list[Node] = []
        self._result = 0
        # A backend's descriptor sets keep freed buffers in spare slots, which Mesa's software driver reads.
        self._backend = _new_backend(self) if chosen_gpu().arch == SOFTWARE else device.backend

    def __getattr__(self, name: str) -> Callable[..., Node]:
        operation = functools.partial(getattr(self.device.ggml, name), self._context)
        setattr(self, name, operation)
        return operation

    def input(self, like: Tensor) -> Node:
        """A tensor that each run is given. The result must depend on it."""
        self._inputs.append(_new_tensor(self._context, TYPES[like.dtype], like.shape[::-1]))
        self.device.ggml.set_input(self._inputs[-1])
        return self._inputs[-1]

    def shaped(self, node: Node, *sizes: int) -> Node:
        return self.reshape_4d(node, *sizes, *[1] * (4 - len(sizes)))

    def reach(self, node: Node) -> Node:
        """Put the steps that lead to a node in order. ggml recurses here, so a deep graph goes in pieces."""
        self.device.ggml.build_forward_expand(self._graph, node)
        return node

    def finish(self, result: Node, scratch: Scratch) -> None:
        ggml, self._result = self.device.ggml, self.reach(result)
        ggml.set_output(result)
        for index in range(ggml.graph_n_nodes(self._graph)):
            if not ggml.backend_supports_op(self.device.backend, node := ggml.graph_node(self._graph, index)):
                raise unfit(f"it lacks ggml's {ggml.op_desc(node).decode()} for sizes {sizes_of(node)}")
        # Without the first call ggml keeps the last graph's layout wherever the sizes allow it.
        if not all(
            step(scratch.address, self._graph) for step in (ggml.gallocr_reserve, ggml.gallocr_alloc_graph)
        ):
            raise MemoryError("the Vulkan device has no room for a step")

    def run(self, *inputs: Tensor) -> Tensor:
        """The result in f32, as [rows, columns], for inputs in the order in which they were declared."""
        for node, data in zip(self._inputs, inputs, strict=True):
            write(node, data)
        if status := self.device.ggml.backend_graph_compute(self._backend, self._graph):
            raise RuntimeError(f"ggml failed with status {status}")
        return read(self._result, torch.empty(sizes_of(self._result)[1::-1]))
