"""Takes the cluster's lock for the rest of the playbook's life."""

from __future__ import annotations

import inspect
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from ansible import constants
from ansible.utils.display import Display

from flodl_deploy.fleet import keeper
from flodl_deploy.fleet.roster import anchors
from flodl_modules.module_utils.base import lock_holder
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import WARNING, Finding, refuse
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.fleet.other_host import OtherHost

WAIT = 600.0
CANDIDATES = 5
ARGUMENTS = {"wait": {"type": "float", "default": WAIT}}


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        wait = self.validate_argument_spec(ARGUMENTS)[1]["wait"]
        if self._task.check_mode or not self.has_file:
            return {"hosts": []}
        name, playbook = self.cluster.name, os.getppid()
        run = digest(constants.DEFAULT_LOCAL_TMP)[:6]  # the folder is this run's own
        lost = f"This run lost touch with the hosts of {name}, and another has taken its lock."
        order = {
            "name": f"flodl-deploy/{digest(name)}",
            "label": f"{service_account(None).name}@{socket.gethostname()} (pid {playbook}, run {run})",
            "pid": playbook,
            "wait": wait,
            "silence": keeper.SILENCE,
            "places": list(self._places()),
            "lost": "ERROR: " + str(Finding("lock-lost", lost, "Run it again.")),
        }
        process = subprocess.Popen(
            [sys.executable, "-IS", keeper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        print(json.dumps(order), file=process.stdin, flush=True)
        for news in map(json.loads, process.stdout):
            if news["outcome"] == "taken":
                return self._taken(news["hosts"], bool(order["places"]))
            holder = "".join(filter(str.isprintable, news["holder"])) or "an unknown process"
            if news["outcome"] == "busy":
                cause = f"{holder} holds the lock of {name} on {news['on']}, and has for the last {wait:g} s."
                raise refuse("locked", cause, "Let that run finish or end it, or raise FLODL_LOCK_WAIT.")
            self.say(
                f"waiting up to {wait:g} s for {holder}, which holds the lock of {name}", host=news["on"]
            )
        raise refuse("killed", "The process that takes the lock ended early.", "Check this machine's memory.")

    def _places(self) -> Iterator[tuple[str, list[str]]]:
        """Whatever --limit selects. Its own hosts come last, in case it leaves out many that are dead."""
        known = [name for name in anchors(self.cluster) if name in self.variables["hostvars"]]
        playing = [name for name in known if name in self.variables["ansible_play_hosts"]]
        source = inspect.getsource(lock_holder)
        for name in dict.fromkeys([*known[:CANDIDATES], *playing[: keeper.COPIES]]):
            if command := OtherHost.to(self, name).python(source):
                yield name, command

    def _taken(self, hosts: list[str], tried: bool) -> dict[str, Any]:
        if not hosts:
            cause = "No host holds this run's lock, so another deploy would not wait for it: " + (
                "none answered." if tried else "it needs ssh with a key, or a local host."
            )
            Display().warning(str(Finding("not-locked", cause, "Run one deploy at a time.", WARNING)))
        return {"hosts": hosts}
