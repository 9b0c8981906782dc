"""The one thread that computes with a stage, as torch keeps threads and memory for each that does."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Cores:
    """How many threads this process computes with, once that differs from when its layers were loaded.

    A deploy changes it when another pipeline's stage comes to the host, or leaves.
    """

    wanted: int | None = None

    @classmethod
    def apply(cls) -> None:
        """Between two steps, on the compute thread."""
        if cls.wanted and cls.wanted != torch.get_num_threads():
            torch.set_num_threads(cls.wanted)


class ComputeThread:
    """Does jobs in order. Unlike a ThreadPoolExecutor's thread, a hung one lets the process end."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="compute", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], T], watch: Callable[[], None] = lambda: None) -> T:
        """Do the work after all earlier work. `watch` is called each second meanwhile, and may raise."""
        future: Future[T] = Future()
        self._jobs.put((work, future))
        while not wait([future], 1).done:
            watch()
        return future.result()

    def close(self) -> None:
        """Wait for the work that was given so far. Any later work never starts."""
        self._jobs.put(None)
        self._thread.join()

    def _serve(self) -> None:
        with torch.inference_mode():
            for work, future in iter(self._jobs.get, None):
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
