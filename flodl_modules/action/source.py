"""Starts a host's build and follows it in short calls, so that a dropped connection costs only one."""

from __future__ import annotations

import base64
import secrets
import time
from collections.abc import Mapping
from typing import Any

import yaml

from flodl_deploy.supply.app import yaml_zip
from flodl_modules.module_utils.base.diffs import diff_of
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.source.job import SILENCE
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.deadline import deadline
from flodl_modules.plugin_utils.forecast import after_groundwork
from flodl_modules.plugin_utils.recipe import task_options

FIRST_WAIT, LONGEST_WAIT = 3.0, 20.0
RETRY_PAUSE = 2.0
STALL = 120.0


def arguments(action: ClusterAction, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The module's arguments, from the file and a task's options. None where no source is asked for."""
    options = task_options(_from_file(action) if action.has_file else {}, given)
    return options if options.get("from") else None


def _from_file(action: ClusterAction) -> dict[str, Any]:
    host, join = action.host, action.host.join
    options = action.site_options
    # floDl's launcher builds for the workers that it starts itself.
    if join and join.source and not (host.worker and action.cluster.traits.has_launcher):
        options |= {key.rstrip("_"): value for key, value in vars(join.source).items()}
    if join and join.ssh:
        options |= {"identity_file": join.ssh.identity_file, "ssh_options": join.ssh.options}
    return {**options, "env": host.env, "stall_timeout": action.cluster.stall_timeout}


def _step(result: dict[str, Any]) -> str:
    before, after = result["before"], result["after"]
    if result["damaged"]:
        return "build the training program again: its binary is missing or damaged"
    changes = [key for key in after if after[key] != before.get(key)]
    return (
        f"update the training program: new {', '.join(changes)}"
        if before and changes
        else "build the training program"
    )


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        options = arguments(self, self._task.args)
        if options is None:
            return {"skipped": True, "msg": "No source is asked for."}
        result = self._foresee(options) if self._task.check_mode else self._follow(options)
        if not result["changed"]:
            return {key: result[key] for key in ("changed", "build", "doubts", "saved") if key in result}
        before, after = (
            yaml.safe_dump(plain(result[side])) if result[side] else "" for side in ("before", "after")
        )
        diff = diff_of("the training program", before, after)
        kept = {key: result[key] for key in ("build", "saved")}
        return {"changed": True, **kept, "steps": [_step(result)], "diff": diff}

    def _foresee(self, options: dict[str, Any]) -> dict[str, Any]:
        """Against the libtorch that the run would have made active by now."""
        libtorch = self.fact(self.name, "flodl_libtorch_result") or {}
        if libtorch.get("changed"):
            options = {**options, "libtorch": libtorch["identity"] or "(a new one)"}
        unasked = {"changed": False, "build": None, "doubts": ["the source's origin cannot be asked yet"]}
        return after_groundwork(self._task, self.name, lambda: self.call("source", **options), unasked)

    def _follow(self, options: dict[str, Any]) -> dict[str, Any]:
        options = {**options, "ticket": secrets.token_hex(8), "pyyaml": base64.b64encode(yaml_zip()).decode()}
        first = result = self.call("source", **{**options, "wait": FIRST_WAIT})
        wait, said = FIRST_WAIT, ""
        while not result["finished"]:
            if result["progress"] not in ("", said):
                self.say(said := result["progress"])
            wait = min(1.5 * wait, LONGEST_WAIT)
            result = self._ask_again({**options, "wait": wait})
        before, after = first["before"], result["after"]
        changed = before != after or first["build"] != result["build"] or result["changed"]
        return {**result, "changed": changed, "before": before, "damaged": first["damaged"]}

    def _ask_again(self, options: dict[str, Any]) -> dict[str, Any]:
        """Reconnects for as long as a step may stall."""
        stall, lost = float(options.get("stall_timeout", STALL)), None
        while True:
            try:
                with deadline(options["wait"] + stall + SILENCE, self.name):
                    return self.call("source", **options)
            except Refusal as refusal:
                if refusal.findings[0].code != "unreachable" or (lost and time.monotonic() - lost > stall):
                    raise
            if lost is None:
                lost = time.monotonic()
                self.say("the connection dropped; the build goes on")
            self._connection._shell.tmpdir = None
            time.sleep(RETRY_PAUSE)
