"""A loaded stage with its caches, and the one thread that computes with them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from flodl_modules.module_utils.findings import refuse
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.tensors import as_stored, stage_units, units

from ..protocol import Sampling, Step
from .config import StageConfig
from .model import Stage
from .sampling import sample
from .weights import Progress, index_tensors, load_tensors

_SHORTEST_STALL = 10.0
T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not (torch.version.hip if name == "rocm" else torch.version.cuda):
        why = f"torch {torch.__version__} is not built for it"
    elif not torch.cuda.is_available():
        why = "torch finds no such GPU"
    else:
        return torch.device("cuda", 0)
    fix = "Check the GPU and its driver with `fdl-deploy probe`, or set the node's device to cpu."
    raise refuse("device-missing", f"The node's device is {name}, but {why}.", fix, permanent=True)


def load_stage(
    arch: Architecture,
    layers: tuple[int, int],
    files: Sequence[Path],
    precision: str = "f32",
    device: str = "cpu",
    progress: Progress = lambda done, total: None,
) -> Stage:
    target = choose_device(device)
    found = index_tensors(files, precision)
    arch = as_stored(arch, found)
    shapes = units(arch)
    wanted = {name: shape for unit in stage_units(arch, *layers) for name, shape in shapes[unit].items()}
    return Stage(arch, *layers, load_tensors(found, wanted, precision, target, progress))


class Engine:
    """Epochs come and go, each with its own threads; their steps take turns here."""

    def __init__(
        self, config: StageConfig, layers: tuple[int, int], files: Sequence[Path], progress: Progress
    ) -> None:
        self.config, self.layers, self._files = config, layers, files
        self.kernel = "torch"
        self.weight_bytes = 0
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "compute")
        self._stage, self._caches = self._call(lambda: self._load(progress), None)
        self.gpus = [] if config.device == "cpu" else [torch.cuda.get_device_name(0)]

    def run(
        self, step: Step, x: torch.Tensor | None, abandoned: threading.Event
    ) -> torch.Tensor | list[int | None]:
        """Hidden states for the next stage; on the last stage, each run's token if it has one."""
        # An abandoned epoch's step must not write to a slot that the next epoch has dealt out again.
        patience = max(self.config.stall_timeout, _SHORTEST_STALL)
        return self._call(lambda: [] if abandoned.is_set() else self._step(step, x), patience)

    def gpu_room(self) -> int | None:
        """The GPU memory that this stage holds or could take."""
        if not self.gpus:
            return None
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()

    def close(self) -> None:
        """Give the weights and caches back, once the step under way has ended."""
        self._thread.shutdown()
        del self._stage, self._caches

    def _call(self, work: Callable[[], T], timeout: float | None) -> T:
        try:
            return self._thread.submit(self._guarded, work).result(timeout)
        except concurrent.futures.TimeoutError:
            raise refuse(
                "stage-stalled",
                f"Stage {self.config.addr} has computed one step for over {timeout:g} s.",
                "Check the host for swapping or a hung GPU. If it is only slow, raise deploy.stall_timeout.",
            ) from None

    def _guarded(self, work: Callable[[], T]) -> T:
        with self._explaining_memory(), torch.inference_mode():
            return work()

    def _load(self, progress: Progress) -> tuple[Stage, list[torch.Tensor]]:
        def count(done: int, total: int) -> None:
            self.weight_bytes = total
            progress(done, total)

        config = self.config
        torch.set_num_threads(config.threads)
        stage = load_stage(
            config.architecture, self.layers, self._files, config.precision, config.device, count
        )
        caches = [stage.new_cache(config.context) for _ in range(config.max_requests)]
        # A kernel that this device lacks must fail now, not on the first request.
        stage.forward(torch.zeros(1, stage.arch.hidden), caches[0], 0).cpu()
        return stage, caches

    def _step(self, step: Step, x: torch.Tensor | None) -> torch.Tensor | list[int | None]:
        stage = self._stage
        x = stage.embed(step.tokens or []) if x is None else x
        parts = zip(step.runs, x.split([run.count for run in step.runs]), strict=True)
        states = [stage.forward(part, self._caches[run.slot], run.position) for run, part in parts]
        if self.layers[1] < stage.arch.layers:
            return torch.cat(states).to("cpu", torch.float32)  # exact for every precision
        return [self._token(part, run.sampling) for run, part in zip(step.runs, states, strict=True)]

    def _token(self, x: torch.Tensor, how: Sampling | None) -> int | None:
        if how is None:
            return None
        logits = self._stage.logits(x[-1:])[0]
        return sample(logits, how) if logits.isfinite().all() else None

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            raise refuse(
                "out-of-memory",
                f"Stage {self.config.addr} ran out of memory on {self.config.device}.",
                "Free memory on the host, lower the context or the precision, or add a node.",
            ) from None
