"""The bounded scratch space through which units pass when a model does not fit the control node."""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from flodl_modules.module_utils.base.files import locked, remove, size_of

from ...records import CACHE_LOCK_WAIT
from .model import Model


@dataclass(frozen=True)
class Stream:
    """A folder with a fixed number of slots, which all of Ansible's workers share through file locks.

    The wait for a slot has no limit of its own, as each holder gives up when it stalls.
    """

    folder: Path
    slots: int  # how many units may be here at once
    kept: Mapping[str, int]  # the units with a slot of their own, and how many nodes take each

    @classmethod
    def of(cls, model: Model, slots: int, deliveries: Iterable[str] = ()) -> Stream:
        """Up to half the slots keep the units that several nodes take, such as a tied embedding."""
        shared = {unit: takers for unit, takers in Counter(deliveries).items() if takers > 1}
        best = sorted(shared, key=lambda unit: (-(shared[unit] - 1) * model.unit_size(unit), unit))
        return cls(
            model.folder / "stream", max(slots, 1), {unit: shared[unit] for unit in best[: slots // 2]}
        )

    def slot(self, unit: str) -> contextlib.AbstractContextManager[Path]:
        """The file in which the unit may lie during the block. It may be there already, for another node."""
        return self._own_slot(unit) if unit in self.kept else self._any_slot()

    def pass_over(self, unit: str) -> None:
        """Count a node that has the unit already, so that the slot is still freed after the last node."""
        if unit in self.kept:
            with self._own_slot(unit):
                pass

    def clear(self) -> None:
        """Drop what an interrupted deploy kept."""
        for lock in self.folder.glob("kept-*.lock"):
            with locked(lock, CACHE_LOCK_WAIT):
                _drop(lock)

    @contextlib.contextmanager
    def _own_slot(self, unit: str) -> Iterator[Path]:
        lock = self.folder / f"kept-{unit}.lock"
        with locked(lock, CACHE_LOCK_WAIT):
            yield lock.with_suffix(".unit")
            with lock.with_suffix(".tally").open("ab") as tally:
                tally.write(b"|")
            if size_of(lock.with_suffix(".tally")) >= self.kept[unit]:
                _drop(lock)

    @contextlib.contextmanager
    def _any_slot(self) -> Iterator[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            for number in range(self.slots - len(self.kept)):
                path = self.folder / f"{number}.lock"
                with path.open("a") as lock:
                    try:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        continue
                    _drop(path)
                    try:
                        yield path.with_suffix(".unit")
                    finally:
                        _drop(path)
                    return
            time.sleep(0.05)


def _drop(lock: Path) -> None:
    for suffix in (".unit", ".part", ".tally"):
        remove(lock.with_suffix(suffix))
