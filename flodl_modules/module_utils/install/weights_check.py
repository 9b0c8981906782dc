"""Reads a node's weight files again, to find the damage that their size and time do not show."""

from __future__ import annotations

import errno
from pathlib import Path
from typing import Collection

from ..base.digests import Digests, digests_of
from ..base.files import size_of
from ..base.findings import refuse
from ..base.isolate import Overdue, isolated
from ..base.layout import Layout
from ..base.ledger import Ledger
from .weights import Store, checkpoint_ledger_file, damage_reports

SLOWEST = 1e6  # bytes a second


def find_damage(
    layout: Layout,
    store: Store,
    signature: str,
    *,
    units: Collection[str] = (),
    checkpoint: Collection[str] = (),
    wrong: Collection[str] = (),
    stall: float,
    check: bool,
) -> list[str]:
    """The damaged ones among these stems of units and names of the user's files. `wrong` are known to be.

    What an interrupted deploy left in `incoming` is dropped if it is damaged, so that it is sent again.
    """

    def read(file: Path) -> Digests:
        try:
            return Digests(*isolated(lambda: _digests(file), timeout=stall + size_of(file) / SLOWEST))
        except Overdue:
            cause = f"Reading {file} does not come to an end."
            raise refuse("stalled", cause, "Check for a hung mount or a failing disk.") from None

    ours, theirs = Ledger(store.ledger_file, read), Ledger(checkpoint_ledger_file(layout), read)
    if check:
        ours.written_to = theirs.written_to = None
    files = [(stem, ours, store.unit_file(signature, stem)) for stem in units]
    files += [(name, theirs, store.ckpt_dir / name) for name in checkpoint]
    damaged = []
    for name, ledger, file in files:
        if name in wrong and ledger.hash_of(file):
            ledger.mark_damaged(file)
        if not (ledger.hash_of(file) and ledger.verify(file)):
            damaged.append(name)
        elif not check:
            damage_reports(layout).clear(file)
    for file in () if check else store.incoming.glob("?" * 64):
        if read(file).sha256 != file.name:
            file.unlink()
    return damaged


def _digests(file: Path) -> Digests:
    """A sector that cannot be read is damage like any other."""
    try:
        return digests_of(file)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return Digests("", {})
