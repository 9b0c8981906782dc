"""Loads a node's layers, and computes its steps."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Sequence
from pathlib import Path

import torch

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.memory import weight_bytes
from flodl_modules.module_utils.model.precision import F32, Precision
from flodl_modules.module_utils.model.tensors import file_precision
from flodl_modules.module_utils.system.gpus.gpu import VULKAN

from ..protocol import DraftOrder, Guesses, Run, Sampling, Step
from . import devices
from .allocation import allocate_cache, cards, shares
from .backends import choose_backend
from .caches import BlockTables, Pass, passes
from .compute import ComputeThread
from .config import Draft, StageConfig
from .draft import DraftModel
from .families import FAMILIES
from .layers import Stage
from .pooling import pooled
from .sampler import Controller, Sampler
from .stored import Check, index_tensors
from .vulkan.ggml import chosen_gpu
from .weights import Progress


class Engine:
    """A node's layers on its devices. Only its `thread` may call `run` and `guess`."""

    def __init__(
        self,
        config: StageConfig,
        layers: tuple[int, int],
        files: Sequence[Path],
        progress: Progress,
        check: Check | None = None,
        draft: Draft | None = None,
        draft_files: Sequence[Path] = (),
    ) -> None:
        self.config, self.layers, self.draft = config, layers, draft
        self._draft_model: DraftModel | None = None
        self.kernel = ""
        self.gpus: list[str] = []
        self.weight_bytes = 0
        self.blocks = 0  # in its KV cache
        self._tables = BlockTables(config.context)
        self._sampler = Sampler()
        self._stages: list[Stage] = []
        self._passes: list[Pass] = []
        self.thread = ComputeThread()
        try:
            self.thread.call(lambda: self._load(files, draft_files, progress, check))
        except BaseException:
            self.thread.close()  # or it would hold the tensors read so far, through the error's traceback
            raise
        self.ends = self._stages[0].device, self._stages[-1].device  # where hidden states come in and leave
        self.state_type = self._stages[-1].state_type  # of those that leave
        self.chunk = min(stage.chunk for stage in self._stages)  # the most positions in a step

    def guess(self, order: DraftOrder, sampled: Sequence[int | None]) -> Guesses:
        """The draft model's guesses after the tokens that the order's step has given."""
        assert self._draft_model
        return self._draft_model.guess(order, sampled)

    def close(self) -> None:
        """Give the weights and caches back, once the epoch that uses them has ended."""
        self.thread.close()
        self._stages, self._passes, self._draft_model = [], [], None
        gc.collect()
        for gpu in self._gpus:
            devices.empty_cache(gpu)
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def _load(
        self, files: Sequence[Path], draft_files: Sequence[Path], progress: Progress, check: Check | None
    ) -> None:
        config = self.config
        torch.set_num_threads(config.threads)
        # A device that is named must be there, even if it gets no layer.
        self._gpus = [one for one in map(devices.choose_device, cards(config)) if one.type != "cpu"]
        self.gpus = (
            [chosen_gpu().name] if VULKAN in config.devices else list(map(devices.gpu_name, self._gpus))
        )
        parts = shares(config, self.layers)
        totals = [weight_bytes(config.architecture, *layers, config.precision) for _, layers in parts]
        draft = self.draft.architecture if self.draft else None
        if draft:
            totals.append(weight_bytes(draft, 0, draft.layers, config.precision))

        def count(done: int, total: int) -> None:
            totals[len(self._stages)] = total
            self.weight_bytes = sum(totals)
            progress(sum(totals[: len(self._stages)]) + done, self.weight_bytes)

        for device, layers in parts:
            self._stages.append(
                load_stage(config.architecture, layers, files, config.precision, device, count, check)
            )
        if draft:
            whole = load_stage(
                draft, (0, draft.layers), draft_files, config.precision, parts[-1][0], count, check
            )
            self._draft_model = DraftModel(whole, config.context, config.architecture.vocab)
        self.kernel = " + ".join(dict.fromkeys(stage.kernel for stage in self._stages))
        self.blocks, self._passes = allocate_cache(
            config, parts, lambda blocks: passes(self._stages, config.kv_cache, config.context, blocks), draft
        )
        # A kernel that this device lacks must fail now, not on the first request.
        trial = Step(0, [Run(0, 0, 1, [Sampling(0, 1, 0, 0)], 0, [0])], None, [])
        self.run(trial, torch.zeros(1, config.architecture.hidden))

    def run(
        self, step: Step, x: torch.Tensor | None, controller: Controller | None = None
    ) -> torch.Tensor | list[int | None] | bytes:
        """Hidden states for the next stage; on the last stage, a token for each `Sampling`, or None.

        An embedding model's last stage gives its vectors.
        """
        x = self._stages[0].embed(self._sampler.tokens(step)) if x is None else x
        spans, slots = list(map(self._tables.span, step.runs)), [run.slot for run in step.runs]
        for one in self._passes:
            for source, target in step.copies:
                one.copy(source, target)
            x = one(x, spans, slots)
        if self.layers[1] < self.config.architecture.layers:
            devices.finish(x.device)
            kind = self._stages[-1].state_type
            return x if x.dtype == kind else x.to(kind)
        if isinstance(arch := self.config.architecture, Description) and arch.embedding:
            return pooled(arch, step, x)
        if not (tokens := self._sampler.sample(self._stages[-1], step, x, controller)):
            devices.finish(x.device)
        return tokens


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
    found = index_tensors(files, file_precision(arch, precision), check, arch.storage)
    return FAMILIES[arch.family].load(arch, layers, found, precision, choose_backend(device), progress)
