"""The deep probe's work on one device: a checked matrix product, a copy in memory, and all-reduces.

The job's own Python runs this file, and it needs only torch. With no arguments it tries each device of this
machine and prints the results. The probe calls `serve`.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib
import json
import os
import platform
import re
import socket
import sys
import time
from typing import Any, Callable

TRIES = 3  # the best counts, since noise only ever slows a try down
SECONDS = 0.15  # of a try: longer than the period in which a CPU quota applies
LONGEST_REDUCE = 0.2  # seconds. A link that needs more is given no larger tensor.
MIB = 1 << 20


class Worker:
    def __init__(self, device: str, number: int = 0, listener: int | None = None) -> None:
        self.torch = importlib.import_module("torch")
        self.dist = importlib.import_module("torch.distributed")
        self.device, self.number = self.torch.device(device), number
        self.on_cpu = self.device.type == "cpu"
        self._product: Any = None
        self._buffers: Any = None
        if self.device.type == "cuda":
            self.torch.cuda.set_device(self.device)
        if listener is not None:  # left to itself, a store would listen on every interface
            with socket.socket(fileno=os.dup(listener)) as bound:
                place = bound.getsockname()[:2]
            self._store = self.dist.TCPStore(
                *place, is_master=True, wait_for_workers=False, master_listen_fd=listener
            )

    def describe(self) -> dict[str, Any]:
        """All that makes one device comparable with another."""
        name, units = "Apple GPU", 0
        if self.on_cpu:
            name, units = cpu_name(), self.torch.get_num_threads()
        elif self.device.type != "mps":
            properties = self.torch.get_device_module(self.device).get_device_properties(self.device)
            name, units = properties.name, getattr(properties, "multi_processor_count", 0)
        return {"type": self.device.type, "name": name, "units": units, "torch": self.torch.__version__}

    def measure(self) -> dict[str, Any]:
        """`wrong` names the work whose result was not exact."""
        wrong: list[str] = []
        return {
            "tflops": self._multiply(wrong) / 1e12,
            "memory_gbps": self._copy(wrong) / 1e9,
            "wrong": wrong,
        }

    def _wait(self) -> None:
        if not self.on_cpu:
            self.torch.get_device_module(self.device).synchronize()

    def _multiply(self, wrong: list[str]) -> float:
        """The factors hold -1, 0 and 1, so every sum is exact, in half precision too."""
        torch = self.torch
        size, dtype = (512, torch.float32) if self.on_cpu else (4096, torch.float16)
        if self._product is None:
            random = torch.Generator().manual_seed(0)
            left, right = torch.randint(-1, 2, (2, size, size), generator=random, dtype=torch.int8)
            weights = torch.randint(1, 1024, (size,), generator=random).double()
            expected = left.double() @ (right.double() @ weights)  # Freivalds' check, made on the CPU
            self._product = left.to(self.device, dtype), right.to(self.device, dtype), weights, expected
        left, right, weights, expected = self._product
        result = torch.empty_like(left)

        def check() -> None:
            if not wrong and not torch.equal(result.cpu().double() @ weights, expected):
                wrong.append("matrix product")

        return (
            2 * size**3 * rate(lambda: torch.matmul(left, right, out=result), self._wait, self.on_cpu, check)
        )

    def _copy(self, wrong: list[str]) -> float:
        """Bytes read and written in a second."""
        torch, size = self.torch, (64 if self.on_cpu else 512) * MIB
        if self._buffers is None:
            source = torch.arange(size // 4, dtype=torch.int32, device=self.device)
            self._buffers = source, torch.empty_like(source)
        source, target = self._buffers
        copies = rate(lambda: target.copy_(source), self._wait, self.on_cpu)
        if not torch.equal(source, target):
            wrong.append("copy in memory")
        return 2 * size * copies

    def reduce(
        self, name: str, store: list[Any], backend: str, first: int, ranks: int, size: int, timeout: float
    ) -> dict[str, Any]:
        """One group's all-reduce. Of this host's workers, `ranks` take part, numbered from `first`."""
        if self.number >= ranks:
            return {}
        dist, rank, limit = self.dist, first + self.number, datetime.timedelta(seconds=timeout)
        meeting = dist.PrefixStore(name, dist.TCPStore(*store, is_master=False, timeout=limit))
        device = self.device if backend == "nccl" else self.torch.device("cpu")
        dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=limit)
        result = time_reduces(lambda mib: self._reduce_once(mib, device, rank, size), backend, size)
        dist.destroy_process_group()
        return result

    def _reduce_once(self, mib: int, device: Any, rank: int, size: int) -> tuple[float, bool]:
        pattern = (self.torch.arange(mib * MIB // 4, dtype=self.torch.int32, device=device) % 251).float()
        tensor = pattern + rank
        self._largest(0.0, tensor.device)  # so that all begin together
        began = time.perf_counter()
        self.dist.all_reduce(tensor)
        self._wait()
        seconds = self._largest(time.perf_counter() - began, tensor.device)
        return seconds, self.torch.equal(tensor, pattern * size + size * (size - 1) // 2)

    def _largest(self, value: float, device: Any) -> float:
        tensor = self.torch.tensor([value], device=device)
        self.dist.all_reduce(tensor, self.dist.ReduceOp.MAX)
        return float(tensor.item())


def rate(
    work: Callable[[], object],
    wait: Callable[[], None],
    on_cpu: bool,
    tried: Callable[[], None] = lambda: None,
) -> float:
    """Calls a second. `wait` returns when the device is done. `tried` follows each try, outside its time."""
    work()
    wait()
    best, batch = 0.0, 1 if on_cpu else 16
    for _ in range(TRIES):
        began, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - began < SECONDS:
            for _ in range(batch):
                work()
            wait()
            calls += batch
        best = max(best, calls / (time.perf_counter() - began))
        tried()
    return best


def time_reduces(once: Callable[[int], tuple[float, bool]], backend: str, ranks: int) -> dict[str, Any]:
    """`once` all-reduces so many MiB, and says whether the sum is exact.

    It returns the slowest rank's seconds, so that all choose the same next size.
    """
    exact = True
    for mib in (1, 16, 256) if backend == "nccl" else (1, 4, 16):
        tries = [once(mib) for _ in range(TRIES)]
        seconds, exact = min(tries)[0], exact and all(good for _, good in tries)
        if seconds > LONGEST_REDUCE:
            break
    carried = 2 * (ranks - 1) / ranks * mib * MIB  # by each rank, which is how nccl-tests counts
    return {"gbps": carried / seconds / 1e9, "wrong": [] if exact else ["all-reduce"]}


def cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as stream:
        if named := re.search(r"^(?:model name|CPU part)\s*: (.+)", stream.read(), re.MULTILINE):
            return named[1]
    return platform.machine()


def serve(kind: Callable[..., object], device: str, *numbers: str) -> None:
    """Answers each line of JSON on the input with one on the output. An exception is the last answer.

    `numbers` are the device's among the host's workers, and optionally a listening socket's descriptor.
    """
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # gloo and NCCL print there
        try:
            worker = kind(device, *map(int, numbers))
            for order in map(json.loads, sys.stdin):
                print(json.dumps(getattr(worker, order.pop("do"))(**order)), file=answers, flush=True)
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers, flush=True)


def try_devices() -> int:
    gpus, wrong = importlib.import_module("torch").cuda.device_count(), False
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", NCCL_SOCKET_IFNAME="lo")
    for device in [f"cuda:{index}" for index in range(gpus)] or ["cpu"]:
        listener = socket.create_server(("127.0.0.1", 0))
        store = list(listener.getsockname())
        worker = Worker(device, 0, listener.detach())
        results = [worker.measure(), worker.measure()]
        # Twice, as a probe forms one group after another. A lone rank carries nothing, so it has no speed.
        results += [worker.reduce(name, store, "nccl" if gpus else "gloo", 0, 1, 1, 60) for name in "ab"]
        print(*map(json.dumps, [worker.describe(), *results]), sep="\n")
        wrong |= any(result["wrong"] for result in results)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(try_devices())
