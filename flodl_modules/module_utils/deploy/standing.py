"""Whether this host has joined: by waiting for it, or at a glance.

Its manifest decides who can say so: its services' own checks, our controller, or else floDl's launcher.
"""

from __future__ import annotations

import os
import subprocess
from typing import Any

from ..agent.admission import await_launcher, standing
from ..agent.cohort import await_cohort
from ..base.commands import ending
from ..base.delegate import in_release
from ..base.findings import Refusal, refuse
from ..base.layout import APP, Layout
from ..base.looks import quoted
from ..base.records import Manifest
from ..install.release import runs_as_wanted
from ..joining import Patience, await_listed, logs_of, raise_faults
from ..versions.good import is_behind

CHECK_LIMIT = 10.0
_RUN = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def await_admission(layout: Layout, stall: float, until: str | None) -> dict[str, Any]:
    """For any host but a pipeline's. With a `stall` of 0 it looks once, and wakes and orders nothing."""
    manifest = layout.manifest()
    if manifest and _has_checks(manifest):
        found = _await_checks(layout, manifest, stall)
    elif manifest and "controller" in manifest and "model" not in manifest:
        found = in_release(layout, await_cohort, manifest, stall, until)
    else:
        found = await_launcher(layout, stall, until)
    return {"changed": False, **found, "pending": is_behind(layout)}


def glance(layout: Layout, until: str | None) -> dict[str, Any] | None:
    """What the wait would return, or None where it would have to wait."""
    try:
        if "model" not in (layout.manifest() or {}):
            return await_admission(layout, 0, until)
        in_release(layout, await_listed, 0)
    except (Refusal, OSError):
        return None
    return {"state": "joined"}


def host_standing(layout: Layout) -> dict[str, Any]:
    """The host's row of `status`, where no controller of ours gives one."""
    row, manifest, running = standing(layout), layout.manifest(), layout.running()
    if manifest and _has_checks(manifest) and running:
        row["running"] = next(iter(running.values())).get("release")
        try:
            row["state"] = _await_checks(layout, manifest, 0)["state"]
        except Refusal as refusal:
            row.update(state="failing", fault=refusal.findings[0].to_json())
    return row


def _has_checks(manifest: Manifest) -> bool:
    return any("check" in spec for spec in manifest["services"].values())


def _await_checks(layout: Layout, manifest: Manifest, stall: float) -> dict[str, Any]:
    failures = {service: status.get("failures", 0) for service, status in layout.running().items()}
    patience = Patience(stall)
    for service in manifest["services"]:
        while why := _why_not_joined(layout, manifest, service):
            raise_faults(layout, manifest, failures)
            if not patience.lasts():
                cause = f"{service} has not passed its check: {why}"
                raise refuse("not-joined", cause, "See its log.", log=logs_of(layout, [service]))
    return {"state": "joined", "notes": []}


def _why_not_joined(layout: Layout, manifest: Manifest, service: str) -> str | None:
    """None if the service runs and passes its check. Else the check's last line, or how it ended."""
    spec, folder = manifest["services"][service], layout.current.resolve()
    if not runs_as_wanted(layout.running().get(service), manifest, service):
        return "it does not run from the active release."
    if "check" not in spec:
        return None
    python, app, settings = (str(folder / name) for name in ("env/bin/python", APP, f"{service}.json"))
    command = [python, "-I", "-c", _RUN, app, spec["check"], settings]
    env = {**os.environ, **spec["env"]}
    try:  # a limit on its whole time, as one that keeps printing makes no progress
        ended = subprocess.run(
            command, input=b"", capture_output=True, env=env, timeout=CHECK_LIMIT, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {CHECK_LIMIT:g} s."
    except OSError as error:
        return f"{python}: {error.strerror}."
    last = (ended.stderr.strip() or ended.stdout.strip()).rpartition(b"\n")[2].decode(errors="replace")
    return quoted(last) or f"it {ending(ended.returncode)}." if ended.returncode else None
