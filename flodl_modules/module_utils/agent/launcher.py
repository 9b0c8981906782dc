"""Asks floDl's launcher how its window stands, and words what follows for a host."""

from __future__ import annotations

import json
from typing import Any, Mapping

from ..access.relay import STATE, ask
from ..base.findings import WARNING, Finding, Refusal, refuse

State = Mapping[str, Any]  # its /state.json
NEW_WINDOW = (
    "Stop floDl's launcher and start it again. Running agents join the new window by themselves, "
    "and `fdl-deploy up` starts a stopped one."
)


def parse_reply(reply: bytes) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the JSON object. Status 0 for anything else."""
    head, _, body = reply.partition(b"\r\n\r\n")
    try:
        return int(head.split()[1]), {**json.loads(body)}
    except (ValueError, IndexError, TypeError, RecursionError):
        return 0, {}


def parse_state(reply: bytes) -> State | None:
    status, state = parse_reply(reply)
    members = state.get("members")
    sound = isinstance(members, list) and all(isinstance(one, dict) and "host" in one for one in members)
    return state if status == 200 and sound and "phase" in state else None


def launcher_state(address: tuple[str, int]) -> State | None:
    """None where no launcher answers, as between two runs."""
    return parse_state(ask(address, STATE))


def is_open(state: State | None) -> bool:
    return state is not None and state["phase"] in ("waiting", "staging")


def lists(state: State | None, host: str) -> bool:
    """The launcher never drops a member, so this does not say that the host's agent is still there."""
    return state is not None and any(member["host"] == host for member in state["members"])


def is_same_window(before: State, now: State | None) -> bool:
    """A window has no id. But its members only grow, and its countdown only falls."""
    if now is None or not is_open(now) or now["members"][: len(before["members"])] != before["members"]:
        return False
    return (now.get("cap_remaining_secs") or 0) <= (before.get("cap_remaining_secs") or 0)


def already_joined(host: str) -> Refusal:
    cause = (
        f"The launcher's open window has a member named {host} already, and refuses a repeated name. "
        "That is an agent of this host that has since stopped, or another machine of the same name."
    )
    return refuse("already-joined", cause, f"{NEW_WINDOW} If two machines share the name, set join.host.")


def turned_away(host: str, reason: str | None) -> Refusal:
    """`reason` is the launcher's. It gives none for a wrong token."""
    if reason is None:
        cause = f"The launcher's window is open, and it hung up on {host}, as it does for a wrong token."
        fix = "Give this host and the launcher the same token, then deploy again or start the launcher again."
        return refuse("not-admitted", cause, fix)
    if "already joined this run" in reason:
        return already_joined(host)
    fix = "Make this host equal to the others in that, and deploy again."
    if reason.startswith(("model mismatch", "run identity mismatch")):
        fix = "Give every host and the launcher the same source and arguments, and deploy again."
    return refuse("not-admitted", f"The launcher refused {host}: {reason}", fix)


def member_gone(host: str) -> Finding:
    cause = (
        f"{host} is a member of the launcher's open window, and its agent has gone or does not answer. "
        "It still counts towards the quorum, so the run would start without it."
    )
    return Finding("member-gone", cause, NEW_WINDOW)


def spoils_window(host: str) -> Finding:
    cause = (
        f"This stops the agent of {host}, a member of the launcher's open window. It still counts towards "
        "the quorum, so the run would start without it, and it cannot join that window again."
    )
    return Finding("window-spoiled", cause, NEW_WINDOW, WARNING)
