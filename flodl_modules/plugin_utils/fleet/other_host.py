"""Reaches another host from within one task: one that the play leaves out, or that no inventory has any more.

`add_host` would make a departed host a member again where the inventory names the cluster's hosts, and
`delegate_to` costs a task for each.
"""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from ansible import constants
from ansible.errors import AnsibleError, AnsibleValueOmittedError
from ansible.inventory.host import Host as InventoryHost
from ansible.module_utils.parsing.convert_bool import boolean
from ansible.playbook.play_context import PlayContext
from ansible.playbook.task import Task
from ansible.plugins.loader import become_loader, connection_loader
from ansible.template import Templar

from flodl_deploy.login import python_command

from ..action import ClusterAction
from ..connection import accept_sudo_rs, name_socket


class OtherHost(ClusterAction):
    """`call` runs a module on that host, with none of the cluster file's options filled in."""

    @classmethod
    def to(cls, action: ClusterAction, name: str, settings: Mapping[str, Any] | None = None) -> OtherHost:
        """`settings` are connection variables. They win over what the inventory says of that name."""
        task, play, manager = action._task, action._task.get_play(), action._task.get_variable_manager()
        host = manager._inventory.hosts.get(name) or InventoryHost(name)
        variables = {**manager.get_vars(play=play, host=host, task=task), **(settings or {})}
        templar = action._templar.copy_with_new_env(available_variables=variables)
        # Not the action's own, which has the port, login and passwords of the play's first host.
        context = PlayContext(play, _typed_passwords(action))
        context.remote_addr = name
        connection = _connection(task, context, templar)
        name_socket(connection, name)
        accept_sudo_rs(connection)
        reached = cls(task, connection, context, action._loader, templar)
        reached.variables = reached.task_vars = variables
        return reached

    @property
    def has_file(self) -> bool:
        return False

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
        """A named interpreter may have several words, as `/usr/bin/env python3` has."""
        *launcher, python = shlex.split(self.interpreter.named or "") or [""]
        return self.command([*launcher, *python_command(source, python)])


def _connection(task: Task, context: PlayContext, templar: Templar) -> Any:
    """The connection, with its shell and become plugins, that the templar's variables ask for."""
    given = _values(templar, ["ansible_connection", "ansible_become", "ansible_become_method"])
    # Not the task's own keyword, in which newer versions of Ansible put the connection of the task's host.
    context.connection = given.get("ansible_connection") or templar.template(task.get_play().connection)
    connection = _load(connection_loader, context.connection, context)
    # A task's own `timeout` and `retries` are not those of its connection.
    keywords = {**task.dump_attrs(), "timeout": context.timeout}
    del keywords["retries"]
    keywords |= {key: value for key in ("password", "become_pass") if (value := getattr(context, key))}
    if task.become if given.get("ansible_become") is None else boolean(given["ansible_become"]):
        method = given.get("ansible_become_method") or task.become_method
        connection.set_become_plugin(_load(become_loader, method))
    for plugin in filter(None, (connection, connection._shell, connection.become)):
        options = plugin.option_definitions.values()
        names = [variable["name"] for option in options for variable in option.get("vars") or ()]
        plugin.set_options(task_keys=keywords, var_options=_values(templar, names))
    return connection


def _load(loader: Any, name: str, *arguments: Any) -> Any:
    if plugin := loader.get(name, *arguments):
        return plugin
    raise AnsibleError(f"The {loader.type} plugin {name!r} was not found.")


def _values(templar: Templar, names: Iterable[str]) -> dict[str, Any]:
    """Those of these variables that are set, and not to `omit`."""
    variables, found = templar.available_variables, {}
    for name in (name for name in names if name in variables):
        with contextlib.suppress(AnsibleValueOmittedError):
            found[name] = templar.template(variables[name])
    return found


def _typed_passwords(action: ClusterAction) -> dict[str, Any]:
    """What -k and -K asked for, unless the first host's variables have taken its place."""
    context = action._play_context
    found = {"conn_pass": ("password", context.password), "become_pass": ("become_pass", context.become_pass)}
    return {
        key: value
        for key, (field, value) in found.items()
        if not any(name in action.variables for name in constants.MAGIC_VARIABLE_MAPPING[field])
    }
