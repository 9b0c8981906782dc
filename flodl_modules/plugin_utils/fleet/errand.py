"""Reaches another host from within one task: one that the play leaves out, or that no inventory has any more.

`add_host` would make a departed host a member again where the inventory names the cluster's hosts, and
`delegate_to` costs a task for each. This leans on how ansible-core 2.19 makes a task's connection.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

from ansible import constants
from ansible.executor.task_executor import TaskExecutor
from ansible.inventory.host import Host as InventoryHost
from ansible.playbook.play_context import PlayContext

from ..action import ClusterAction
from ..ssh_sockets import name_socket


class Errand(ClusterAction):
    """`call` runs a module on that host, with none of the cluster file's options filled in."""

    @classmethod
    def to(cls, action: ClusterAction, name: str, settings: Mapping[str, Any] | None = None) -> Errand:
        """`settings` are connection variables. They win over what the inventory says of that name."""
        task, play, manager = action._task, action._task.get_play(), action._task.get_variable_manager()
        host = manager._inventory.hosts.get(name) or InventoryHost(name)
        variables = {**manager.get_vars(play=play, host=host, task=task), **(settings or {})}
        templar = action._templar.copy_with_new_env(available_variables=variables)
        # Not the action's own, which has the port, login and passwords of the play's first host.
        context = PlayContext(play, _typed_passwords(action))
        context.remote_addr = name
        executor = TaskExecutor(
            host, task, variables, context, action._loader, action._shared_loader_obj, None, manager
        )
        kind = templar.template(variables.get("ansible_connection")) or task.connection
        executor._connection = executor._get_connection(variables, templar._engine, kind)
        executor._set_connection_options(variables, templar._engine)
        name_socket(executor._connection, name)
        errand = cls(task, executor._connection, context, action._loader, templar)
        errand.variables = variables
        return errand

    @property
    def has_file(self) -> bool:
        return False

    def setting(self, name: str) -> Any:
        return self._templar.template(self.variables.get(name))

    @property
    def is_local(self) -> bool:
        return bool(self._connection.transport == "local")

    def command(self, words: list[str]) -> list[str] | None:
        """What runs these words there as the login, on Ansible's shared connection. None if not by ssh."""
        link = self._connection
        if self.is_local:
            return words
        if link.transport != "ssh" or link.get_option("password"):
            return None
        link.host = link.get_option("host") or self.name
        built = link._build_command(
            link.get_option("ssh_executable"), "ssh", "-T", link.host, shlex.join(words)
        )
        return [os.fsdecode(word) for word in built]

    def python(self, source: str) -> list[str] | None:
        named = str(self.setting("ansible_python_interpreter") or "auto")
        return self.command([*shlex.split("python3" if named.startswith("auto") else named), "-ISc", source])


def _typed_passwords(action: ClusterAction) -> dict[str, Any]:
    """What -k and -K asked for, unless the first host's variables have taken its place."""
    context = action._play_context
    found = {"conn_pass": ("password", context.password), "become_pass": ("become_pass", context.become_pass)}
    return {
        key: value
        for key, (field, value) in found.items()
        if not any(name in action.variables for name in constants.MAGIC_VARIABLE_MAPPING[field])
    }
