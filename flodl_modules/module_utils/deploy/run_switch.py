"""What a deploy does to a run that is under way, just before it activates another release."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path

from ..base.files import read_json
from ..base.layout import Layout
from ..install.release import JOIN
from ..script.prepare import given_script
from ..script.record import ScriptStore
from ..script.workspace import Workspace
from ..versions.good import known_programs
from ..versions.pin import UNNAMED_RUN, Pin, Version, deployed_version, is_outdated, is_pinning, join_service


def has_edit(layout: Layout, release: str) -> bool:
    """Whether a run is under way here, and a new one on `release` would differ from it."""
    pin = Pin.read(layout)
    if pin is None or pin.ended:
        return False
    return is_outdated(layout, release) or bool(Workspace(ScriptStore(layout), pin.version).edited(pin.files))


def end_run(layout: Layout) -> None:
    """For `--force`, while the agent is stopped. It tells the controller, which begins the next run."""
    if pin := Pin.read(layout):
        Workspace(ScriptStore(layout), pin.version).note_outputs(pin.files)
        replace(pin, ended=True).write(layout)


def pin_unnamed_run(layout: Layout) -> None:
    """Write the pin that an agent from before pins has not. The controller drops it if the run is over."""
    active = join_service(layout)
    if active is None or is_pinning(active):
        return
    news = read_json(layout.service_file(JOIN, "progress")) or {}
    if news.get("phase") != "training" and not (layout.state / "outcome.json").exists():
        return
    release = news.get("release") if join_service(layout, news.get("release")) else None
    service, version = join_service(layout, release), deployed_version(layout, release)
    if service is None or version is None:
        return
    for record in known_programs(layout):  # a later deploy may have replaced its record
        if record.get("script", {}).get("signature") == news.get("script") != version.script["signature"]:
            version = Version.of(service, record)
    script = Path(version.script["path"])
    if not version.script["tree"]:
        if not script.is_file():
            return
        version = replace(version, script=asdict(given_script(script)))
    workspace = Workspace(ScriptStore(layout), version)
    workspace.pin(UNNAMED_RUN, workspace.delivered() or workspace.files(), version.env, "")
