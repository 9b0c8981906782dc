"""The threads and the scratch memory with which the C kernels run."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Callable

import torch
from torch import Tensor

from ..compute import Cores
from .library import Job, Library


class Workers:
    """It has torch's thread count, and one caller."""

    def __init__(self, library: Library) -> None:
        self.code, self._threads = library.code, torch.get_num_threads()
        self._helpers = concurrent.futures.ThreadPoolExecutor(
            max(self._threads, os.cpu_count() or 1), "kernels"
        )
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def do(self, entry: Callable[[Job, int], None], job: Job, x: Tensor, inputs: int, outputs: int) -> Tensor:
        """Run a job on rows of so many inputs."""
        if x.shape[1:] != (inputs,) or not len(x):
            raise ValueError(f"{list(x.shape)} is not rows of {inputs} numbers")
        if x.dtype != torch.float32 or not x.is_cpu or not x.is_contiguous():
            x = x.to("cpu", torch.float32).contiguous()
        out = torch.empty(len(x), outputs, dtype=torch.float32)
        job.x, job.out, job.count = x.data_ptr(), out.data_ptr(), len(x)
        threads = job.team.threads = Cores.wanted or self._threads
        if (size := self.code.scratch_bytes(job)) > self._scratch.nbytes:
            self._scratch = torch.empty(size + size // 8, dtype=torch.uint8)
        job.scratch = self._scratch.data_ptr()
        helpers = [self._helpers.submit(entry, job, thread) for thread in range(1, threads)]
        entry(job, 0)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return out
