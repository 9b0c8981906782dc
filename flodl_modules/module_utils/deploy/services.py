"""Brings a host's services in line with one release without ending a run, or removes them."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

from ..agent.admission import warning_before_stop
from ..agent.supervisor import STOP_GRACE
from ..base import commands
from ..base.files import remove, write_json
from ..base.findings import refuse
from ..base.layout import APP, FORMAT, Layout, has_job, read_stored
from ..base.logs import tail
from ..base.records import Manifest
from ..base.site import Site
from ..install.release import CONTROLLER, JOIN, activate, active_name, runs_as_wanted
from ..joining import await_idle, try_in_release
from ..script.prepare import given_script
from ..script.record import ScriptStore
from ..script.workspace import Workspace
from ..system.services import PROCESS, choose_kind, enable_linger, lacks_linger, manager_of
from ..system.unit import install_step
from ..versions.good import forget, is_behind, known_programs, last_good, restore_program, restore_variant
from ..versions.pin import UNNAMED_RUN, Pin, Version, deployed_version, is_outdated, is_pinning, join_service

START_WAIT = 30.0


class Changes(NamedTuple):
    steps: list[str]  # in words
    restarts: list[str]  # the services that ran before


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
    news = layout.progress(JOIN)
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


def roll_back(site: Site, stall: float, *, force: bool) -> list[str]:
    """As gently as a deploy goes forward. Returns what had to change, in words."""
    layout = site.layout
    good = site.do(lambda: last_good(layout))
    if good is None:
        raise refuse("no-release", "No version has come up on this host yet.", "Run the whole deploy.")
    site.do(lambda: try_in_release(layout, await_idle, stall, drain=False, own_only=True))
    steps = site.do(lambda: restore_variant(layout, good) + restore_program(layout, good))
    return steps + ensure_services(site, good["release"], force=force, stall=stall, check=False).steps


def is_training(site: Site) -> bool:
    """Whether to stop this host's agent may end a job, of either training workload."""
    status = site.running().get(JOIN, {})
    return has_job(site.do(lambda: site.layout.progress(JOIN)), status)


def let_script_save(site: Site) -> None:
    """Stop a torch host's agent, and wait for it: a service manager would kill its script after 20 s."""
    status = site.running().get(JOIN, {})
    if status.get("stop_timeout") and is_training(site):

        def signal_agent() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(status["pid"], signal.SIGTERM)

        site.do(signal_agent)
        limit = status["stop_timeout"] + STOP_GRACE
        commands.wait_for(lambda: site.running().get(JOIN, {}).get("pid") != status["pid"], limit)


def with_window_warning(site: Site, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result of `work`, with a warning in `findings` if it stops a member of floDl's open window."""
    warning = site.do(lambda: (found := warning_before_stop(site.layout)) and found.to_json())
    result = work()
    stops = {f"restart {JOIN}", f"remove {JOIN}"} & set(result["steps"])
    return {**result, "findings": [warning]} if warning and stops else result


def hands_over(service: str, status: Mapping[str, Any] | None) -> bool:
    """Whether its agent holds a port. Such an agent is told to become the new release's, and not stopped."""
    return service == CONTROLLER and bool(status and status.get("listens"))


def require_startable(site: Site, release: str) -> None:
    """An agent that hands over to one which cannot start is lost, and with it all that waits at its port."""
    folder = site.layout.releases / release
    command = [str(folder / "env/bin/python"), "-I", str(folder / APP), "check"]

    def trial() -> str | None:
        ended = commands.run(command, stall=START_WAIT, env=dict(os.environ))
        return None if ended.ok else ended.output

    if (output := site.do(trial)) is not None:
        fix = f"Run it as {site.account.name}: {shlex.join(command)}"
        raise refuse("agent-not-started", f"The agent of release {release} cannot start.", fix, log=output)


def installed(site: Site) -> dict[str, str]:
    """Each service that we have set up here, with its kind of manager."""
    record = site.do(lambda: read_stored(site.layout.state / "services.json", {"services": {str: str}}))
    return dict(record["services"]) if record else {}


def _record(site: Site, services: Mapping[str, str]) -> None:
    record = {"format": FORMAT, "services": dict(services)}
    site.do(lambda: write_json(site.layout.state / "services.json", record))


def ensure_services(
    site: Site,
    release: str,
    kind: str | None = None,
    *,
    manifest: Manifest | None = None,
    force: bool = False,
    stall: float = 120.0,
    check: bool,
) -> Changes:
    """Activate the release and run its services. Returns what had to change.

    Check mode may be given the `manifest` of a release that is yet to be written.
    `force` waits for no request, restarts a job that runs on another version, and ends an edited run.
    """
    account, layout = site.account, site.layout
    kind = kind or choose_kind(account, root=os.geteuid() == 0)
    manager = manager_of(site, kind)
    manifest = manifest or site.do(lambda: layout.manifest(release))
    if manifest is None:
        if check:
            return Changes(["activate the new release"], [])
        raise refuse("no-release", f"Release {release} is not on this host.", "Run the whole deploy again.")
    wanted = sorted(manifest["services"], key=lambda service: service != CONTROLLER)
    known, running = installed(site), site.running()
    if not check:
        site.do(lambda: pin_unnamed_run(layout))
    ends_run = force and site.do(lambda: has_edit(layout, release))
    if ends_run or (force and site.do(lambda: is_behind(layout, release))):
        running[JOIN] = {}
    elif JOIN in wanted and is_training(site):
        kind = known.get(JOIN, kind)
        manager = manager_of(site, kind)
        running[JOIN]["release"] = release  # it takes the release up by itself, when its run has ended
    retired = [service for service, old in known.items() if service not in wanted or old != kind]
    unset = [service for service in wanted if known.get(service) != kind or manager.fault(service)]
    starts = [
        service
        for service in wanted
        if service in retired or not runs_as_wanted(running.get(service), manifest, service)
    ]
    switch = site.do(lambda: active_name(layout)) != release
    linger = lacks_linger(account, kind)
    steps = [
        *(["activate the new release"] if switch else []),
        *(["enable linger"] if linger else []),
        *(f"remove {service}" for service in retired),
        *(_set_up_step(kind, one, manager.fault(one) if one in known else None) for one in unset),
        *(f"{'restart' if service in running else 'start'} {service}" for service in starts),
    ]
    changes = Changes(steps, [service for service in starts if service in running])
    if check or not steps:
        return changes
    if switch and running:
        require_startable(site, release)
    if CONTROLLER in running and CONTROLLER in (*starts, *retired) and not force:
        site.do(lambda: try_in_release(layout, await_idle, stall, own_only=True))
    if linger:
        enable_linger(site)
    if JOIN in (*starts, *retired):
        let_script_save(site)
    for service in retired:
        manager_of(site, known[service]).uninstall(service)
    _record(site, dict.fromkeys(wanted, kind))
    for service in unset:
        manager.install(service)
    staying = [one for one in starts if one not in retired and hands_over(one, site.running().get(one))]
    for service in reversed(starts):  # all stop first: one may take over another's port
        if service not in staying:
            manager.stop(service)
    if ends_run:
        site.do(lambda: end_run(layout))
    site.do(lambda: activate(layout, release))
    for service in starts:
        if service in staying:
            site.do(layout.service_file(service, "restart").touch)
        else:
            site.do(lambda: remove(layout.service_file(service, "status")))  # noqa: B023
            manager.start(service)
        _await_agent(site, service, release)
    return changes


def _set_up_step(kind: str, service: str, fault: str | None) -> str:
    return f"set up {service} as a plain process" if kind == PROCESS else install_step(service, fault)


def _await_agent(site: Site, service: str, release: str) -> None:
    deadline = time.monotonic() + START_WAIT
    restart_request = site.layout.service_file(service, "restart")
    while site.do(restart_request.exists) or site.running().get(service, {}).get("release") != release:
        if time.monotonic() > deadline:
            log = site.do(lambda: tail(site.layout, service, 15))
            cause = f"The agent of {service} did not start within {START_WAIT:.0f} s."
            fix = f"Run it as {site.account.name}: {shlex.join(site.layout.agent_command(service))}"
            raise refuse("agent-not-started", cause, fix, log=log)
        time.sleep(0.05)


def remove_services(site: Site, *, for_good: bool = True, check: bool) -> list[str]:
    """Stop everything, also across a reboot. Unless `for_good`, a rollback may start it again."""
    known = installed(site)
    if known and not check:
        let_script_save(site)  # while the controller can still tell the other hosts
        for service, kind in known.items():
            manager_of(site, kind).uninstall(service)
        _record(site, {})
    if for_good and not check:
        site.do(lambda: forget(site.layout))
    return [f"remove {service}" for service in known]
