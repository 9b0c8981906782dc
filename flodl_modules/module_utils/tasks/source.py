"""The module's work: from its options to `ensure_build`, and from the outcome to its result."""

from __future__ import annotations

import base64
import json
import os
from typing import Any, Mapping

from ..base.account import Account
from ..base.entry import ACCOUNT_ARGUMENTS, account_of
from ..base.findings import Finding, Refusal
from ..base.isolate import on_behalf
from ..base.layout import Layout
from ..base.owned import SAVED, named_in
from ..base.remote import ssh_options
from ..libtorch.ensure import ensure_libtorch
from ..libtorch.store import libtorch_environment
from ..source.job import ensure_build
from ..source.order import DEFAULT_BUILD, Source
from ..versions.good import restore_variant, version_of_program

ARGUMENTS = {
    **ACCOUNT_ARGUMENTS,
    **{
        name: {"type": "str"}
        for name in ("cwd", "bin", "identity_file", "home", "cluster", "host", "ticket", "libtorch")
    },
    "from": {"type": "str", "required": True},
    "build": {"type": "str", "default": DEFAULT_BUILD},
    "ssh_options": {"type": "list", "elements": "str", "default": []},
    "env": {"type": "json", "no_log": True},
    "stall_timeout": {"type": "float", "default": 120},
    "wait": {"type": "float"},
    "ask_origin": {"type": "bool", "default": True},
    "pyyaml": {"type": "str", "no_log": True},  # no secret, but too long for a log
}


def act(module: Any) -> dict[str, Any]:
    account = account_of(module)
    return on_behalf(account, lambda: _run_or_restore(account, module.params, module.check_mode))


def _run_or_restore(account: Account, given: Mapping[str, Any], check: bool) -> dict[str, Any]:
    """On a new libtorch, the agent could not run the build that a failed one leaves it with."""
    try:
        return run_task(account, given, check=check)
    except Refusal as refusal:
        if check or not given["cluster"]:
            raise
        layout = Layout.of(account, given["home"], given["cluster"], given["host"])
        version = version_of_program(layout)
        if not (version and restore_variant(layout, version)):
            raise
        cause = "The libtorch of the last good build was restored, so that this host can still run it."
        restored = Finding("rolled-back", cause, "Mend the fault, or undo the change, and deploy again.")
        raise Refusal([*refusal.findings, restored], permanent=refusal.permanent, log=refusal.log) from None


def run_task(account: Account, given: Mapping[str, Any], *, check: bool) -> dict[str, Any]:
    home, env, stall = (
        account.flodl_home(given["home"]),
        json.loads(given["env"] or "{}"),
        given["stall_timeout"],
    )
    root = (
        Layout.of(account, given["home"], given["cluster"], given["host"]).root if given["cluster"] else home
    )
    try:
        site = (given["cluster"], given["host"]) if given["cluster"] else None
        libtorch = ensure_libtorch(home, None, [], env=env, stall=stall, site=site, check=True).active
    except Refusal:
        if not check:
            raise
        libtorch = None  # an earlier role would have replaced it
    key = given["identity_file"] and str(account.expand(given["identity_file"]))
    progress: list[str] = []
    outcome = ensure_build(
        root / "source",
        Source(given["from"], given["cwd"], given["build"], given["bin"]),
        libtorch_env=libtorch_environment(libtorch, {**os.environ, **env}) if libtorch else {},
        libtorch_identity=(check and given["libtorch"]) or (libtorch.identity if libtorch else ""),
        ssh_options=ssh_options(root / "ssh", "source", key, given["ssh_options"]),
        env=env,
        stall=stall,
        check=check,
        ask_origin=given["ask_origin"],
        say=progress.append,
        wait=given["wait"],
        ticket=given["ticket"],
        yaml_zip=base64.b64decode(given["pyyaml"]) if given["pyyaml"] else None,
    )
    return {
        "changed": outcome.changed,
        "finished": outcome.finished,
        "progress": progress[-1] if progress else "",
        "build": outcome.build and outcome.build.to_json(),
        "before": outcome.before,
        "after": outcome.after,
        "damaged": outcome.damaged,
        "saved": [] if check else named_in(root / SAVED),
    }
