"""Reads a run's log from its controller, and follows it to the run's end."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..config import Cluster
from .common import harmless, progress
from .controller import controller_client
from .stored import ask_stored, is_down

RETURN_WAIT, DIAL_AGAIN = 300.0, 1.0  # for a controller that restarts, or a host that reboots
_PASSING = ("controller-lost", "controller-unreachable", "unreachable")

Line = Mapping[str, Any]  # at, host, rank and text. A launcher's has no rank, and the controller's no host.


def print_line(line: Line) -> None:
    who = ":".join(str(part) for part in (line["host"], line["rank"]) if part is not None) or "controller"
    print(harmless(f"[{who}] {line['text']}"), flush=True)


def follow_run(
    cluster: Cluster,
    run: int | None = None,
    *,
    show: Callable[[Line], None] = print_line,
    host: str | None = None,
    last: int | None = None,
    follow: bool = True,
) -> dict[str, Any]:
    """Show the lines of a run, by default the current one, from its start until it has ended.

    It waits for a run that has yet to begin, and outlasts a restart of the controller. Returns its entry
    in `history` of /state.json, with its `outcome`, `exit` and `cause`. A window that expires is a Refusal.

    If the cluster is down from the start, it shows the stored log.

    Of the lines so far, only the `last` are shown. Without `follow` it ends with those.
    """
    position, standing, heard_at = 0, "", None
    held: collections.deque[Line] | None = collections.deque(maxlen=last) if last else None
    while True:
        try:
            with contextlib.closing(
                _events(cluster, run or 0, position, follow, stored=not heard_at)
            ) as events:
                for event in events:
                    run, position, heard_at = event["run"], event["position"], time.monotonic()
                    lines = [line for line in event["lines"] if host in (None, line["host"])]
                    if held is not None:
                        held.extend(lines)
                        lines, held = ([], held) if event.get("more") else (list(held), None)
                    for line in lines:
                        show(line)
                    if event.get("done"):
                        return dict(event["outcome"])
                    if event.get("standing", standing) != standing:
                        progress(standing := event["standing"])
        except Refusal as refusal:
            passes = refusal.findings[0].code in _PASSING
            if not (passes and follow and heard_at and time.monotonic() < heard_at + RETURN_WAIT):
                raise
            if standing:
                progress(f"The controller does not answer. Dialling again for {RETURN_WAIT:.0f} s.")
            standing = ""
            time.sleep(DIAL_AGAIN)


def _events(
    cluster: Cluster, run: int, position: int, follow: bool, *, stored: bool
) -> Generator[dict[str, Any], None, None]:
    """`stored` lets the controller's files answer in its place."""
    try:
        with controller_client(cluster, asks=True) as client:
            yield from client.events(f"/log?run={run}&position={position}&follow={int(follow)}")
            return
    except Refusal as refusal:
        if not (stored and is_down(refusal)):
            raise
    with ask_stored(cluster, None, {"for": "log", "run": run}) as reply:
        while not (event := reply.object()).get("done"):
            yield event
    if follow and event["outcome"]["exit"] is None:
        yield {**event, "done": False}
        cause = f"The cluster {cluster.name} is down, and run {event['run']} has not ended."
        raise refuse("not-training", cause, "Resume it with `fdl-deploy up`.")
    yield event
