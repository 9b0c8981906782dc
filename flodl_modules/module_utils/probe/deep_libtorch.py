"""The deep probe's work on a host of floDl, which has libtorch and no torch for Python.

It calls libtorch's and NCCL's C interfaces through ctypes, so it needs no compiler. That interface has no
gloo, so CPUs add their tensors at the first rank, over TCP.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import random
import re
import socket
import struct
import time
from array import array
from ctypes import byref, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Callable, Sequence

from .deep_worker import MIB, cpu_name, rate, time_reduces

GPU_LIBRARIES = {"cuda": ("libtorch_cuda.so", "libnccl.so.2"), "rocm": ("libtorch_hip.so", "librccl.so")}
NCCL_FLOAT32, NCCL_SUM = 7, 0
NAME_BYTES = 32  # of a group's name, with which a rank greets the first

Add = Callable[[bytearray], float]  # sums floats over all ranks in place, and returns the seconds


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Tensor:
    """A matrix on the worker's device, or else a view of `data` on the CPU."""

    def __init__(self, worker: Worker, dtype: str, rows: int, columns: int, data: Any = None) -> None:
        self._worker, self._data, self.handle = worker, data, c_void_p()
        shape = c_int64(2), (c_int64 * 2)(rows, columns), (c_int64 * 2)(columns, 1)
        on_gpu = data is None and not worker.on_cpu
        kinds = (f"dtype_{dtype}", f"device_type_{'cuda' if on_gpu else 'cpu'}")
        rest = *(worker.torch[f"aoti_torch_{kind}"]() for kind in kinds), 0, byref(self.handle)
        if data is None:
            worker.call("empty_strided", *shape, *rest)
        else:
            start = byref(ctypes.c_char.from_buffer(data))
            worker.call("create_tensor_from_blob", start, *shape, c_int64(0), *rest)

    def __del__(self) -> None:
        self._worker.call("delete_tensor_object", self.handle)

    @property
    def pointer(self) -> c_void_p:
        pointer = c_void_p()
        self._worker.call("get_data_ptr", self.handle, byref(pointer))
        return pointer

    def copy(self, source: Tensor) -> Tensor:
        """Takes the source's values, from any device and type."""
        self._worker.call("copy_", self.handle, source.handle, 0)
        return self

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Becomes their product."""
        self._worker.call("mm_out", self.handle, left.handle, right.handle)
        return self


class Worker:
    """`device` is cpu, or cuda or rocm with a colon and the card's model. Its card is first in the mask."""

    def __init__(self, device: str, number: int = 0, listener: int | None = None) -> None:
        self.kind, _, self.model = device.partition(":")
        self.number, self.on_cpu = number, self.kind == "cpu"
        self.folder = Path(os.environ["LIBTORCH_PATH"])
        self.torch = ctypes.CDLL(str(self.folder / "lib/libtorch_cpu.so"), os.RTLD_GLOBAL)
        if not self.on_cpu:
            ctypes.CDLL(str(self.folder / "lib" / GPU_LIBRARIES[self.kind][0]), os.RTLD_GLOBAL)
        self._listener = None if listener is None else socket.socket(fileno=listener)
        self._flag = Tensor(self, "float32", 1, 1)

    def call(self, function: str, *arguments: Any) -> None:
        if self.torch[f"aoti_torch_{function}"](*arguments):
            log = os.pread(2, MIB, 0).decode(errors="replace")  # a file, where libtorch has written why
            reasons = re.findall(r"Exception in aoti_torch: (.*)", log)
            raise RuntimeError(reasons[-1] if reasons else f"libtorch's {function} failed")

    def describe(self) -> dict[str, Any]:
        """All that makes one device comparable with another."""
        version = "built here"
        with contextlib.suppress(OSError):
            version = (self.folder / "build-version").read_text().strip()
        threads = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
        kind, name, units = ("cpu", cpu_name(), threads) if self.on_cpu else ("cuda", self.model, 0)
        return {"type": kind, "name": name, "units": units, "torch": f"libtorch {version} on {self.kind}"}

    def measure(self) -> dict[str, Any]:
        """`wrong` names the work whose result was not exact."""
        wrong: list[str] = []
        flops, copied = self._multiply(wrong), self._copy(wrong)
        return {"tflops": flops / 1e12, "memory_gbps": copied / 1e9, "wrong": wrong}

    def _wait(self) -> None:
        """A copy to the CPU waits for all that the device was given before."""
        Tensor(self, "float32", 1, 1, bytearray(4)).copy(self._flag)

    def _multiply(self, wrong: list[str]) -> float:
        """The factors hold -1, 0 and 1, so every sum is exact, in half precision too."""
        size, dtype = (512, "float32") if self.on_cpu else (4096, "float16")
        chance, signs = random.Random(0), bytes((255, 0, 1) * 86)[:256]
        factors = [Tensor(self, "int8", size, size, _noise(chance, size**2).translate(signs)) for _ in "ab"]
        left, right = (Tensor(self, dtype, size, size).copy(factor) for factor in factors)
        result, wide = (
            Tensor(self, dtype, size, size),
            Tensor(self, "float64", size, size, bytearray(8 * size**2)),
        )

        def times(matrix: Tensor, column: array[float]) -> array[float]:
            product = array("d", bytes(8 * size))
            into, by = (Tensor(self, "float64", size, 1, one) for one in (product, column))
            into.multiply(wide.copy(matrix), by)
            return product

        weights = array("d", (chance.randrange(1, 1024) for _ in range(size)))
        expected = times(factors[0], times(factors[1], weights))  # Freivalds' check, made on the CPU

        def check() -> None:
            if not wrong and times(result, weights) != expected:
                wrong.append("matrix product")

        return 2 * size**3 * rate(lambda: result.multiply(left, right), self._wait, self.on_cpu, check)

    def _copy(self, wrong: list[str]) -> float:
        """Bytes read and written in a second."""
        mib = 64 if self.on_cpu else 256
        sent, back = _noise(random.Random(0), MIB) * mib, bytearray(mib * MIB)
        source, target = (Tensor(self, "int32", mib, MIB // 4) for _ in "ab")
        source.copy(Tensor(self, "int32", mib, MIB // 4, sent))
        copies = rate(lambda: target.copy(source), self._wait, self.on_cpu)
        Tensor(self, "int32", mib, MIB // 4, back).copy(target)
        if back != sent:
            wrong.append("copy in memory")
        return 2 * mib * MIB * copies

    def reduce(
        self, name: str, store: list[Any], backend: str, first: int, ranks: int, size: int, timeout: float
    ) -> dict[str, Any]:
        """One group's all-reduce. Of this host's workers, `ranks` take part, numbered from `first`."""
        if self.number >= ranks:
            return {}
        rank = first + self.number
        with contextlib.ExitStack() as held:
            star = _Star(held, self._listener if rank == 0 else None, name, store, size, timeout)
            add = self._over_nccl(held, star, rank, size) if backend == "nccl" else self._over_tcp(star)

            def once(mib: int) -> tuple[float, bool]:
                def pattern(factor: int, offset: int) -> bytes:
                    return array("f", (one * factor + offset for one in range(256))).tobytes()

                data = bytearray(pattern(1, rank)) * (1024 * mib)
                star.largest(0.0)  # so that all begin together
                seconds = star.largest(add(data))
                return seconds, data == pattern(size, size * (size - 1) // 2) * (1024 * mib)

            return time_reduces(once, backend, size)

    def _over_tcp(self, star: _Star) -> Add:
        def total(parts: Sequence[bytearray]) -> bytearray:
            count, length = len(parts), len(parts[0]) // 4
            ones = Tensor(self, "float32", 1, count, array("f", [1] * count))
            rows = Tensor(self, "float32", count, length, bytearray().join(parts))
            Tensor(self, "float32", 1, length, parts[0]).multiply(ones, rows)
            return parts[0]

        def add(data: bytearray) -> float:
            began = time.perf_counter()
            star.combine(data, total)
            return time.perf_counter() - began

        return add

    def _over_nccl(self, held: contextlib.ExitStack, star: _Star, rank: int, size: int) -> Add:
        nccl, shared, group = ctypes.CDLL(GPU_LIBRARIES[self.kind][1]), bytearray(128), c_void_p()
        nccl.ncclGetErrorString.restype = ctypes.c_char_p

        def call(function: str, *arguments: Any) -> None:
            if status := nccl[function](*arguments):
                raise RuntimeError(f"{function}: {nccl.ncclGetErrorString(status).decode()}")

        def all_reduce(tensor: Tensor, count: int) -> None:
            place = tensor.pointer  # the last argument is the default stream, which libtorch uses too
            call("ncclAllReduce", place, place, c_size_t(count), NCCL_FLOAT32, NCCL_SUM, group, None)
            self._wait()

        def add(data: bytearray) -> float:
            count = len(data) // 4
            here = Tensor(self, "float32", 1, count, data)
            there = Tensor(self, "float32", 1, count).copy(here)
            all_reduce(self._flag, 1)  # so that all begin together, as their copies took unlike times
            began = time.perf_counter()
            all_reduce(there, count)
            seconds = time.perf_counter() - began
            here.copy(there)
            return seconds

        if rank == 0:
            call("ncclGetUniqueId", byref(_UniqueId.from_buffer(shared)))
        star.combine(shared, lambda parts: parts[0])
        call("ncclCommInitRank", byref(group), size, _UniqueId.from_buffer(shared), rank)
        held.callback(nccl.ncclCommAbort, group)
        return add


class _Star:
    """A group's ranks, each connected to the first. Only that one is given a `listener`."""

    def __init__(
        self,
        held: contextlib.ExitStack,
        listener: socket.socket | None,
        name: str,
        store: list[Any],
        size: int,
        timeout: float,
    ) -> None:
        greeting, self._is_first, self._links = name.encode().ljust(NAME_BYTES), bool(listener), []
        if listener is None:
            self._links.append(held.enter_context(socket.create_connection(tuple(store), timeout)))
            self._links[0].sendall(greeting)
        while listener and len(self._links) < size - 1:
            listener.settimeout(timeout)
            link = held.enter_context(listener.accept()[0])
            link.settimeout(timeout)
            with contextlib.suppress(OSError):  # a rank of an earlier group, which has failed
                self._links += [link] * (_receive(link, bytearray(NAME_BYTES)) == greeting)
        for link in self._links:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def combine(self, data: bytearray, how: Callable[[Sequence[bytearray]], bytearray]) -> None:
        """Every rank's `data` becomes what `how` makes of them all, the first rank's first."""
        if self._is_first:
            data[:] = how([data, *(_receive(link, bytearray(len(data))) for link in self._links)])
        for link in self._links:
            link.sendall(data)
        if not self._is_first:
            _receive(self._links[0], data)

    def largest(self, value: float) -> float:
        data = bytearray(struct.pack("!d", value))
        self.combine(data, max)  # numbers that are not negative sort as their bytes do
        return float(struct.unpack("!d", data)[0])


def _receive(link: socket.socket, into: bytearray) -> bytearray:
    rest = memoryview(into)
    while rest:
        if not (count := link.recv_into(rest)):
            raise ConnectionError("another rank has hung up")
        rest = rest[count:]
    return into


def _noise(chance: random.Random, size: int) -> bytearray:
    return bytearray(chance.getrandbits(8 * size).to_bytes(size, "little"))
