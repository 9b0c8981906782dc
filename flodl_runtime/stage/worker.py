"""The one thread that computes with a stage.

A step leaves the CPU's caches cold, so that the Python in `concurrent.futures` would show in every token.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Reply = queue.SimpleQueue[tuple[Any, BaseException | None]]


class Worker:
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
