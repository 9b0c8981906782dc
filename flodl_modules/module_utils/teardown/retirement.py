"""Takes a host out of a cluster whose file no longer names it: now, or when its job has ended."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any, NoReturn, Sequence

from ..access.keys import remove_keys
from ..base.files import digest, remove, write_json
from ..base.isolate import isolated
from ..base.layout import FORMAT, Layout
from ..base.lock_holder import take
from ..base.machine import this_machine
from ..base.roster import roster_file
from ..base.site import Site
from ..deploy.services import installed, is_training
from ..install.release import JOIN, SECRETS
from ..system.services import manager_of
from .task import tear_down

POLL = 0.5
IDLE = 3.0  # seconds without a job: more than a cohort takes to form again


def look(site: Site) -> dict[str, Any]:
    """What runs here. `place` names the machine and the folder, which an address alone does not."""
    running = site.running()
    return {
        "place": [this_machine(), str(site.layout.root)],
        "training": is_training(site),
        "running": bool(running),
        "serving": bool(running.keys() - {JOIN}),
    }


def retire(site: Site, others: Sequence[str], *, check: bool) -> dict[str, Any]:
    """Stop all of it, and destroy what would let it in again. Its other files stay."""
    result = tear_down(site, purge=False, others=others, check=check)
    steps = result["steps"] + site.do(lambda: _remove_credentials(site.layout, check))
    return {**result, "changed": bool(steps), "steps": steps}


def _remove_credentials(layout: Layout, check: bool) -> list[str]:
    secrets = [file for name in SECRETS for file in layout.releases.glob(f"*/{name}")]
    for file in [] if check else [*secrets, roster_file(layout), layout.retiring]:
        remove(file)
    keys = remove_keys(layout.root / "ssh", check=check)
    return [*(["remove the token"] if secrets else []), *(["remove its ssh keys"] if keys else [])]


def retire_later(site: Site, others: Sequence[str], *, check: bool) -> dict[str, Any]:
    """Leave a process that retires the host after its job. A reboot ends the job, and starts no agent."""
    marker = site.layout.retiring
    lock = take(f"\0flodl-retiring/{digest(str(marker))}")  # the process inherits it, so there is only one
    waits = isinstance(lock, str)
    steps = [] if waits and site.do(marker.exists) else ["have it stop when its job ends"]
    if steps and not check:
        site.do(lambda: write_json(marker, {"format": FORMAT}))
        for service, kind in installed(site).items():
            manager_of(site, kind).disable(service)
        if not waits:
            isolated(lambda: os.fork() or _retire_after_job(site, marker, others))
    if not isinstance(lock, str):
        lock.close()
    return {"changed": bool(steps), "steps": steps}


def _retire_after_job(site: Site, marker: Path, others: Sequence[str]) -> NoReturn:
    try:
        busy_at = time.monotonic()
        while site.do(marker.exists):
            if is_training(site):
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at > IDLE:
                retire(site, others, check=False)
            time.sleep(POLL)
    finally:
        os._exit(0)


def reinstate(site: Site, *, check: bool) -> dict[str, Any]:
    """The host is back in the file before its job has ended."""
    marker = site.layout.retiring
    due = site.do(marker.exists)
    if due and not check:
        site.do(lambda: remove(marker))
    return {"changed": due, "steps": ["keep it after its job"] if due else []}
