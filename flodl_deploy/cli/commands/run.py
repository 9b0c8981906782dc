"""`run` and `cancel`: begin a PyTorch run with the present source and these arguments, and end one."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.script.archive import NEEDS_DEPLOY

from ...config import Cluster, unsupported
from ...supply.source_folder import SourceFolder, choose_files
from ..common import EnvOption, FileOption, JsonOption, load, note, print_json, progress
from ..controller import controller_client, load_deployed, state_of
from ..passthrough import with_flags
from ..run_log import follow_run, print_line
from ..runner import Flags, run_playbook
from ..submit import releases_of, sender_of, submit, why_deploy
from .results import require_runs
from .up import report_deploy

INTERRUPTED = 130
MOST_ARGUMENTS = 100_000  # characters
_WAIT_OR_REPLACE = "Wait for it with `fdl-deploy logs --follow`, or end it: `fdl-deploy run --replace`."


@with_flags(limit=False)
def run(
    flags: Flags,
    args: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGS]", help="The script's arguments. Default: join.args."),
    ] = None,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    replace: Annotated[bool, typer.Option("--replace", help="First cancel a run that is under way.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="End once the run has begun.")] = False,
) -> None:
    """Send the source, follow a new PyTorch run, and end with its exit code. Ctrl-C leaves it running."""
    cluster = load(file, env)
    require_runs(cluster, "`run`")
    if findings := unsupported(cluster):
        raise Refusal(findings, permanent=True)
    if sum(map(len, args or ())) > MOST_ARGUMENTS:
        raise typer.BadParameter(f"The arguments pass {MOST_ARGUMENTS:,} characters. Put them in a file.")
    try:
        number = _begin(cluster, flags, args or None, replace=replace)
    except KeyboardInterrupt:
        note("Interrupted. `fdl-deploy status` shows whether a run has begun.")
        raise typer.Exit(INTERRUPTED) from None
    goes_on = f"Run {number} goes on. `fdl-deploy logs --follow` follows it, and `fdl-deploy cancel` ends it."
    if detach:
        print_json({"run": number}) if json_output else print(goes_on)
        return
    try:
        ended = follow_run(cluster, number, show=print_json if json_output else print_line)
    except KeyboardInterrupt:
        note(goes_on)
        raise typer.Exit(INTERRUPTED) from None
    note(f"Run {number}: {ended['outcome']}, exit {ended['exit']}. {ended['cause']}".rstrip())
    raise typer.Exit(ended["exit"])


def _begin(cluster: Cluster, flags: Flags, args: list[str] | None, *, replace: bool) -> int:
    folder = _folder(cluster)  # a source that cannot be sent must not cost the run under way
    state = _state(cluster)
    if state and _is_under_way(state):
        if not replace:
            raise refuse("run-under-way", f"Run {state['run']} is under way.", _WAIT_OR_REPLACE)
        note(_cancel(cluster, state["run"]))
    releases = {} if flags.inventories else releases_of(cluster)
    why = why_deploy(cluster, state, releases)
    if why is None:
        for text in folder.notes if folder else ():
            note(f"warning: {text}")
        try:
            return submit(cluster, folder, args, releases=releases)
        except Refusal as refusal:
            if refusal.findings[0].code not in (NEEDS_DEPLOY, "wrong-token"):
                raise
            why = refusal.findings[0].cause
    progress(f"{why} Deploying first.")
    began = time.monotonic()
    _deploy(cluster, flags, args)
    folder = _folder(cluster)
    try:
        return submit(cluster, folder, args, deployed_for=time.monotonic() - began)
    except Refusal as refusal:  # the deploy has resumed a run that `down` had stopped
        if not (refusal.findings[0].code == "run-under-way" and (state := _state(cluster))):
            raise
    if not replace:
        cause = f"Run {state['run']} had not ended, so the deploy has resumed it. No new run has begun."
        raise refuse("run-under-way", cause, _WAIT_OR_REPLACE)
    note(_cancel(cluster, state["run"]))
    return _begin(cluster, flags, args, replace=False)


def _folder(cluster: Cluster) -> SourceFolder | None:
    sender = sender_of(cluster)
    return choose_files(cluster, sender) if sender else None


def _deploy(cluster: Cluster, flags: Flags, args: list[str] | None) -> None:
    """It may begin a run by itself, so it has the arguments."""
    outcome = run_playbook("deploy", cluster, flags, {"flodl_run": {"args": args}})
    if outcome.rc:
        with contextlib.redirect_stdout(sys.stderr):
            report_deploy(outcome, False)
        raise typer.Exit(outcome.exit_code)


def _state(cluster: Cluster) -> dict[str, Any] | None:
    """None where a deploy has to make the controller answer, or to say why it cannot."""
    with contextlib.suppress(Refusal), controller_client(cluster, asks=False) as client:
        state = state_of(client)
        if (state.get("cluster"), state.get("workload")) == (cluster.name, cluster.workload):
            return state
    return None


def _is_under_way(state: Mapping[str, Any]) -> bool:
    """Also one whose window has expired while it waited for its hosts to return."""
    expired = (state["error"] or {}).get("code") == "window-expired"
    return bool(state["cohort"]) and (expired or state["phase"] not in ("done", "failed"))


def cancel(file: FileOption = None, env: EnvOption = None, json_output: JsonOption = False) -> None:
    """End the PyTorch run that is under way, for good. The cluster stays up, and the run's files stay."""
    cluster = load_deployed(file, env)
    require_runs(cluster, "`cancel`")
    with controller_client(cluster, asks=True) as client:
        state = client.state()
    is_due = _is_under_way(state) or state["phase"] not in ("done", "failed")
    said = _cancel(cluster, state["run"]) if is_due else f"No run is under way: run {state['run']} has ended."
    print_json({"run": state["run"], "cancelled": is_due}) if json_output else print(said)


def _cancel(cluster: Cluster, number: int) -> str:
    """Returns when its ranks have ended, or the controller has given up on their hosts."""
    with controller_client(cluster, asks=True) as client:
        with client.download(f"/run/cancel?run={number}"):
            progress(f"Cancelling run {number}. Its script has up to {cluster.stop_timeout:g} s to save.")
        while (state := client.state())["run"] == number and state["phase"] == "training":
            time.sleep(0.2)
    lost = [one["host"] for one in state["cohort"] if one["fate"] == "lost" and state["run"] == number]
    later = f" Any ranks on {some(lost)} end when the controller hears from there." if lost else ""
    return f"Run {number} is cancelled.{later}"
