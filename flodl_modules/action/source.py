"""Starts a host's build and follows it in short calls, so that a dropped connection costs only one."""

from __future__ import annotations

import base64
import secrets
import time
from typing import Any

from ..module_utils.findings import Refusal
from ..module_utils.source.job import SILENCE
from ..plugin_utils.action import ClusterAction
from ..plugin_utils.options import task_options
from ..plugin_utils.probe.deadline import deadline
from ..plugin_utils.supply.app import yaml_zip

FIRST_WAIT, LONGEST_WAIT = 3.0, 20.0
RETRY_PAUSE = 2.0
STALL = 120.0


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        options = task_options(self._from_file() if self.has_file else {}, self._task.args)
        if not options.get("from"):
            return {"skipped": True, "msg": "No source is asked for."}
        if self._task.check_mode:
            result = self.call("source", **options)
            result["changed"] |= bool((self.fact(self.name, "flodl_libtorch_result") or {}).get("changed"))
        else:
            result = self._follow(options)
        return {key: result[key] for key in ("changed", "build", "diff")}

    def _from_file(self) -> dict[str, Any]:
        host, join = self.host, self.host.join
        options: dict[str, Any] = {"cluster": self.cluster.name, "host": self.name, "home": host.home}
        # floDl's launcher builds for the workers that it starts itself.
        if join and join.source and not (host.worker and self.cluster.workload == "flodl"):
            options |= {key.rstrip("_"): value for key, value in vars(join.source).items()}
        if join and join.ssh:
            options |= {"identity_file": join.ssh.identity_file, "ssh_options": join.ssh.options}
        return {**options, "env": host.env, "stall_timeout": self.cluster.stall_timeout}

    def _follow(self, options: dict[str, Any]) -> dict[str, Any]:
        options = {**options, "ticket": secrets.token_hex(8), "pyyaml": base64.b64encode(yaml_zip()).decode()}
        first = result = self.call("source", **{**options, "wait": FIRST_WAIT})
        wait, said = FIRST_WAIT, ""
        while not result["finished"]:
            if result["progress"] not in ("", said):
                self.say(said := result["progress"])
            wait = min(1.5 * wait, LONGEST_WAIT)
            result = self._ask_again({**options, "wait": wait})
        before, after = first["diff"]["before"], result["diff"]["after"]
        changed = before != after or first["build"] != result["build"] or result["changed"]
        return {**result, "changed": changed, "diff": {"before": before, "after": after}}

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
