"""Puts a host's lines in a far end's authorized_keys, and learns the far end's host keys."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleError

from flodl_deploy.access.far_end import Reply, login_arguments, over_ssh, script, trusted_here
from flodl_deploy.access.lines import fallback, refusal, warnings
from flodl_deploy.config import Cluster
from flodl_deploy.planning.work import files_diff
from flodl_modules.plugin_utils.action import ClusterAction, plain


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        given = plain(self._task.args)
        cluster = self.cluster if self.has_file else Cluster(Path())
        if given.get("ssh_config"):
            cluster = replace(cluster, ssh_config=Path(os.path.expanduser(given["ssh_config"])))
        return grant(self, cluster, given["end"])


def grant(via: ClusterAction, cluster: Cluster, end: dict[str, Any]) -> dict[str, Any]:
    """Where the inventory has the far end, `via` is connected to it, and its login and sudo apply."""
    text = script(end["user"], end["lines"], end.get("folder"), check=via._task.check_mode)
    arguments = login_arguments(cluster, end)
    replies = [_through_ansible(via, text)] if end["via"] else []
    if arguments and not any(reply.failure is None for reply in replies):
        replies.append(over_ssh(arguments, text))
    unreached = Reply(frozenset(), False, f"{end['host']} is the host itself, on another port.")
    last = replies[-1] if replies else unreached
    host_keys = set(trusted_here(arguments) if arguments else ()).union(*(one.host_keys for one in replies))
    unmade = [] if last.failure else end.get("unmade", [])  # keys that check mode has not made
    plain_ends = tuple(f":{purpose}" for purpose in last.plain)
    written = {
        key: fallback(line) if line.endswith(plain_ends) else line for key, line in end["lines"].items()
    }
    lines = [line or f"(without {key})" for key, line in written.items() if last.changed]
    lines += [f"(a line for the new {purpose} key)" for purpose in unmade]
    login, keeps = f"{end['user']}@{end['host']}", unmade or any(end["lines"].values())
    steps = [f"{'authorize' if keeps else 'withdraw'} its keys at {login}"] if lines else []
    return {
        "changed": bool(lines),
        "failure": last.failure,
        "refusal": last.refused and refusal(end, last.refused, last.private_key).to_json(),
        "findings": [finding.to_json() for finding in warnings(login, last.plain)],
        "host_keys": sorted(host_keys),
        "steps": [*steps, *(f"keep an edited file as {login}:{file}" for file in last.kept)],
        "diff": files_diff(f"{login}:.ssh/authorized_keys", lines),
    }


def _through_ansible(via: ClusterAction, text: str) -> Reply:
    try:
        done = via._low_level_execute_command("/bin/sh -s", in_data=text.encode())
    except AnsibleError as error:
        return Reply.read("", str(error))
    return Reply.read(done["stdout"], done["stderr"])
