"""Computes a node's steps: loading its layers, the thread that runs them, their caches, and sampling."""

from __future__ import annotations

import ctypes
import gc
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.memory import PREFILL_CHUNK
from flodl_modules.module_utils.model.precision import F32, Precision

from ..protocol import Run, Sampling, Step
from . import devices
from .backends import choose_backend
from .config import StageConfig
from .families import FAMILIES
from .layers import Span, Stage, StageWeights
from .stored import Check, index_tensors
from .weights import Progress, load_tensors

Pass = Callable[[Tensor, Sequence[Run]], Tensor]  # hidden states in and out, for the runs in order
Reply = queue.SimpleQueue[tuple[Any, BaseException | None]]
_SHORTEST_STALL = 10.0
T = TypeVar("T")


class Engine:
    """A node's layers on its devices. It runs one step at a time, whichever epoch's thread submits it."""

    def __init__(
        self,
        config: StageConfig,
        layers: tuple[int, int],
        files: Sequence[Path],
        progress: Progress,
        check: Check | None = None,
    ) -> None:
        self.config, self.layers = config, layers
        self.kernel = ""
        self.gpus: list[str] = []
        self.weight_bytes = 0
        self._stages: list[Stage] = []
        self._passes: list[Pass] = []
        self._worker = ComputeThread()
        self._call(lambda: self._load(files, progress, check), None)
        self.ends = self._stages[0].device, self._stages[-1].device  # where hidden states come in and leave

    def run(
        self, step: Step, x: torch.Tensor | None, abandoned: threading.Event
    ) -> torch.Tensor | list[int | None]:
        """Hidden states for the next stage; on the last stage, each run's token if it has one."""
        # An abandoned epoch's step must not write to a slot that the next epoch has dealt out again.
        patience = max(self.config.stall_timeout, _SHORTEST_STALL)
        return self._call(lambda: [] if abandoned.is_set() else self._step(step, x), patience)

    def gpu_room(self) -> int | None:
        """The GPU memory that this stage holds or could take."""
        return devices.gpu_room(self._gpus[0]) if self._gpus else None

    def close(self) -> None:
        """Give the weights and caches back, once the step under way has ended."""
        self._worker.close()
        self._stages, self._passes = [], []
        gc.collect()
        for gpu in self._gpus:
            devices.empty_cache(gpu)
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def _call(self, work: Callable[[], T], timeout: float | None) -> T:
        try:
            return self._worker.call(work, timeout)
        except queue.Empty:
            raise refuse(
                "stage-stalled",
                f"Stage {self.config.addr} has computed one step for over {timeout:g} s.",
                "Check the host for swapping or a hung GPU. If it is only slow, raise deploy.stall_timeout.",
            ) from None
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            raise refuse(
                "out-of-memory",
                f"Stage {self.config.addr} ran out of memory on {'+'.join(self.config.devices)}.",
                "Free memory on the host, lower the context or the precision, or add a node.",
            ) from None

    def _load(self, files: Sequence[Path], progress: Progress, check: Check | None) -> None:
        config = self.config
        torch.set_num_threads(config.threads)
        # A device that is named must be there, even if it gets no layer.
        self._gpus = [one for one in map(devices.choose_device, config.devices) if one.type != "cpu"]
        self.gpus = list(map(devices.gpu_name, self._gpus))
        parts, family = shares(config, self.layers), FAMILIES[config.architecture.family]
        totals = [family.weight_bytes(config.architecture, layers, config.precision) for _, layers in parts]

        def count(done: int, total: int) -> None:
            totals[len(self._stages)] = total
            self.weight_bytes = sum(totals)
            progress(sum(totals[: len(self._stages)]) + done, self.weight_bytes)

        for device, layers in parts:
            self._stages.append(
                load_stage(config.architecture, layers, files, config.precision, device, count, check)
            )
        self.kernel = " + ".join(stage.kernel for stage in self._stages)
        self._passes = passes(self._stages, config.kv_cache, config.context, config.max_requests)
        # A kernel that this device lacks must fail now, not on the first request.
        trial = Step(0, [Run(0, 0, 1, Sampling(0, 1, 0, 0))], None)
        self._step(trial, torch.zeros(1, config.architecture.hidden))

    def _step(self, step: Step, x: torch.Tensor | None) -> torch.Tensor | list[int | None]:
        x = self._stages[0].embed(step.tokens or []) if x is None else x
        for one in self._passes:
            x = one(x, step.runs)
        if self.layers[1] < self.config.architecture.layers:
            x = x.float()  # holds every precision exactly, so neighbours may differ
            devices.finish(x.device)
            return x
        ends = itertools.accumulate(run.count for run in step.runs)
        wanted = [end - 1 for run, end in zip(step.runs, ends, strict=True) if run.sampling]
        if not wanted:
            devices.finish(x.device)
            return [None] * len(step.runs)
        logits = iter(self._stages[-1].logits(x if len(wanted) == len(x) else x[wanted]).numpy(force=True))
        return [sample(next(logits), run.sampling) if run.sampling else None for run in step.runs]


def load_stage(
    arch: Architecture,
    layers: tuple[int, int],
    files: Sequence[Path],
    precision: Precision = F32,
    device: str = "cpu",
    progress: Progress = lambda done, total: None,
    check: Check | None = None,
) -> Stage:
    """Read some layers from weight files, and build them by the model's family on the device's backend."""
    family, backend = FAMILIES[arch.family], choose_backend(device)
    found = index_tensors(files, precision, check)
    wanted = family.tensor_shapes(arch, layers, found)
    tensors = load_tensors(found, wanted, precision, backend.device, progress)
    return family.build(StageWeights(arch, layers, precision, tensors), backend)


def shares(config: StageConfig, layers: tuple[int, int]) -> list[tuple[str, tuple[int, int]]]:
    """Each device's layers: `gpu_layers` on the first, and the rest on the second."""
    start, stop = layers
    whole = len(config.devices) == 1 or config.gpu_layers is None
    border = stop if whole else min(stop, start + (config.gpu_layers or 0))
    parts = zip(config.devices, [(start, border), (border, stop)], strict=False)
    return [(device, part) for device, part in parts if part[0] < part[1]]


class ComputeThread:
    """The one thread that computes with a stage.

    It is no ThreadPoolExecutor: a step leaves the CPU's caches cold, so that one's Python slows every token.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Reply] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="compute", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], T], timeout: float | None) -> T:
        """Raises queue.Empty after `timeout` seconds, while the work goes on."""
        reply: Reply = queue.SimpleQueue()
        self._jobs.put((work, reply))
        result: T
        result, error = reply.get(timeout=timeout)
        if error:
            raise error
        return result

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _serve(self) -> None:
        with torch.inference_mode():
            for work, reply in iter(self._jobs.get, None):
                try:
                    reply.put((work(), None))
                except BaseException as error:
                    reply.put((None, error))


def passes(stages: Sequence[Stage], kv_cache: str, context: int, slots: int) -> list[Pass]:
    """What runs these stages in order, with their KV cache where the setting `kv_cache` puts it."""
    if kv_cache == "none":
        return [Recomputed(stages, context, slots)]
    return [
        (OnHost if kv_cache == "host" and stage.device.type != "cpu" else OnDevice)(stage, context, slots)
        for stage in stages
    ]


class OnDevice:
    """Keeps each slot's keys and values on the stage's device."""

    def __init__(self, stage: Stage, context: int, slots: int) -> None:
        self._stage = stage
        self._caches = [stage.new_cache(context) for _ in range(slots)]

    def __call__(self, x: Tensor, runs: Sequence[Run]) -> Tensor:
        return self._stage.run(x, [Span(self._caches[run.slot], run.position, run.count) for run in runs])


class OnHost:
    """Keeps keys and values in RAM, and copies one layer's of one request at a time to the GPU."""

    def __init__(self, stage: Stage, context: int, slots: int) -> None:
        self._stage = stage
        self._lent = stage.new_cache(context, 1)
        self._caches = torch.empty(slots, stage.depth, *self._lent.shape[1:], dtype=stage.cache_type)

    def __call__(self, x: Tensor, runs: Sequence[Run]) -> Tensor:
        return torch.cat(list(map(self._one, x.split([run.count for run in runs]), runs)))

    def _one(self, x: Tensor, run: Run) -> Tensor:
        lent, old, new = self._lent[0], slice(run.position), slice(run.position, run.position + run.count)
        for layer, kept in enumerate(self._caches[run.slot]):
            lent[:, :, old] = kept[:, :, old]
            x = self._stage.run(x, [Span(self._lent, run.position, run.count)], layer)
            kept[:, :, new] = lent[:, :, new]
        return x


class Recomputed:
    """Keeps only the hidden states that came in. The whole context passes through one layer after another."""

    def __init__(self, stages: Sequence[Stage], context: int, slots: int) -> None:
        self._stages = [(stage, stage.new_cache(context, 1)) for stage in stages]
        self._inputs = torch.empty(slots, context, stages[0].arch.hidden)

    def __call__(self, x: Tensor, runs: Sequence[Run]) -> Tensor:
        return torch.cat(list(map(self._one, x.split([run.count for run in runs]), runs)))

    def _one(self, x: Tensor, run: Run) -> Tensor:
        inputs = self._inputs[run.slot, : run.position + run.count]
        inputs[run.position :] = x
        states = inputs.clone()
        for stage, cache in self._stages:
            for layer in range(stage.depth):
                for index, chunk in enumerate(states.split(PREFILL_CHUNK)):
                    chunk.copy_(stage.run(chunk, [Span(cache, index * PREFILL_CHUNK, len(chunk))], layer))
        return states[run.position :].clone()


def sample(logits: ArrayLike, how: Sampling) -> int | None:
    """Choose the next token. None where a logit is not finite."""
    scores = np.asarray(logits)
    best = int(scores.argmax())  # the first NaN, if there is one
    if not -np.inf < scores.min() <= scores[best] < np.inf:
        return None
    if how.temperature == 0 or how.top_k == 1:
        return best
    top, tokens = float(scores[best]), None
    if 0 < how.top_k < len(scores):
        tokens = np.flatnonzero(scores >= np.partition(scores, -how.top_k)[-how.top_k])
        tokens = tokens[np.argsort(-scores[tokens], kind="stable")[: how.top_k]]
        scores = scores[tokens]
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((scores.astype(np.float64) - top) / how.temperature)
    total = weights.sum()
    if tokens is None and how.top_p < 1:
        # Lighter tokens together weigh less than what top-p drops, so they need no sorting.
        tokens = np.flatnonzero(weights >= min(1, (1 - how.top_p) * total / len(weights)))
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        weights = weights[tokens]
    mass = weights.cumsum()
    last = int(mass.searchsorted(min(how.top_p * total, mass[-1])))  # the token that reaches top_p stays
    place = min(int(mass.searchsorted(how.draw * mass[last], "right")), last)
    return place if tokens is None else int(tokens[place])
