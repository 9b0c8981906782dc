"""The one call that a deploy and the agent both make."""

from __future__ import annotations

import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from ..base.findings import Refusal, refuse
from . import job, manifest
from .build import expected_state
from .fetch import require_cwd, require_fetchable, require_origin
from .kept import Build, build_of, whole_record
from .order import Folder, Order, Origin, Source
from .shell import Shell, end_of, shown

POLL = 0.05
SAY_EVERY = 2.0
DOUBTS = 20  # polls for which a holder must look stuck: one that has just taken the lock does for a moment


@dataclass(frozen=True)
class Outcome:
    before: Mapping[str, Any]  # from, commit, tree, cwd, build, bin, args, run, libtorch, env; or nothing
    after: Mapping[str, Any]
    build: Build | None  # the last good one; None only in check mode or while unfinished
    finished: bool = True
    repaired: bool = False  # built again with nothing in the state changed
    damaged: bool = False  # there was a build, and it was not whole

    @property
    def changes(self) -> list[str]:
        return sorted(key for key in self.after if self.after[key] != self.before.get(key))

    @property
    def changed(self) -> bool:
        return self.repaired or bool(self.changes)


def ensure_build(
    folder: Path,
    source: Source,
    *,
    libtorch_env: Mapping[str, str],
    libtorch_identity: str,
    ssh_options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    stall: float = 120.0,
    check: bool,
    ask_origin: bool = True,
    say: Callable[[str], None] | None = None,
    wait: float | None = None,
    ticket: str | None = None,
    yaml_zip: bytes | None = None,
) -> Outcome:
    """Fetch, and build if the tree, command, `env` or libtorch changed. Call it as the folder's owner.

    The work goes on if the caller dies, and the next call waits for it. With `wait`, the call returns
    unfinished after that many seconds, and a call with the same `ticket` follows the same job.
    A check without `ask_origin` takes a git ref to be where it was.
    """
    if not stall > 0 or not re.fullmatch(r"\w{1,64}", ticket or "any"):
        cause = "stall must be above 0, and a ticket is up to 64 letters and digits."
        raise refuse("bad-request", cause, "Correct the task's options.", permanent=True)
    place, origin = Folder(folder.absolute()), Origin.parse(source.from_)
    libtorch, declared = (libtorch_env, libtorch_identity), env is not None
    order = Order(place, source, origin, *libtorch, ssh_options, env or {}, stall, yaml_zip, declared)
    old = whole_record(place)
    before = old["state"] if old else {}
    damaged = old is None and place.record("build").exists()
    if old or not check:  # on a new host, an earlier role has yet to install the tools
        require_fetchable(order)
    if check:
        after = expected_state(order, old, ask_origin)
        if ask_origin and after != before and not (old and origin.ref):
            _preview(order)
        return Outcome(before, after, build_of(place, old), damaged=damaged)
    if not _follow(order, ticket or secrets.token_hex(8), wait, say):
        return Outcome(before, before, build_of(place, old), finished=False, damaged=damaged)
    new = whole_record(place)
    if new is None:
        raise refuse("build-killed", f"The build in {folder} was removed as it ended.", "Run it again.")
    repaired = old is not None and old["kept"] != new["kept"] and before == new["state"]
    return Outcome(before, new["state"], build_of(place, new), repaired=repaired, damaged=damaged)


def _preview(order: Order) -> None:
    """Refuses what shows without a fetch. A run manifest is left to the build, which has PyYAML."""
    tree = require_origin(order, Shell(order.stall))
    if tree and not (tree / manifest.NAME).is_file():
        require_cwd(tree, manifest.recipe_of(order.source, None)["cwd"])


def _follow(order: Order, ticket: str, wait: float | None, say: Callable[[str], None] | None) -> bool:
    """Whether the job ended in time."""
    started = said_at = time.monotonic()
    said, doubts = "", 0
    while (answer := job.advance(order, ticket)) is None:
        now = time.monotonic()
        doubts = doubts + 1 if job.is_stuck(order.folder, order.stall) else 0
        if doubts > DOUBTS:
            cause = f"The process that builds in {order.folder.root} has stopped responding."
            raise refuse("busy", cause, "End it (`fuser build.lock` there names it), and check the disk.")
        over = wait is not None and now - started >= wait and not doubts
        if say and (over or now - said_at >= SAY_EVERY):
            said_at, line = now, shown(end_of(order.folder.log, 4096)[-1:])
            if line and line != said:
                say(said := line)
        if over:
            return False
        time.sleep(POLL)
    if answer["refusal"]:
        raise Refusal.from_json(answer["refusal"])
    return True
