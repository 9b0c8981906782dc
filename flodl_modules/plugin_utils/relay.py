"""Passes an order to a process that the probe left on a host. A bare command costs a tenth of a module."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from functools import partial
from typing import Any

from ansible.errors import AnsibleError

from flodl_deploy.login import python_command, reply_in

from ..module_utils.base.findings import refuse
from .action import ClusterAction, plain
from .deadline import each_within
from .fleet.other_host import OtherHost

LOGIN_SECONDS = 20.0  # for ssh, sudo and Python to start on a busy host
# To import `socket` would double the cost of this program.
RELAY = (
    "import _socket,sys;i=sys.stdin.buffer;s=_socket.socket();p=int(i.readline());"
    "s.settimeout(float(i.readline()));s.connect(('127.0.0.1',p));s.sendall(i.read());"
    "sys.stdout.buffer.write(b'\\n'+b''.join(iter(lambda:s.recv(65536),b''))+b'\\n')"
)


def with_login(action: ClusterAction, listener: Mapping[str, Any]) -> dict[str, Any]:
    """A listener on the action's own host, with what the task's keywords say of the way there.

    Another host's task has those keywords only as they are for itself.
    """
    link = action._connection
    options = {"ansible_user": "remote_user", "ansible_port": "port"}
    login = {name: link.get_option(option) for name, option in options.items() if link.has_option(option)}
    login = {name: value for name, value in login.items() if value}
    return {**listener, "login": plain({**login, "ansible_connection": link.ansible_name})}


class Listeners(dict[str, Mapping[str, Any]]):
    """By host, how to reach such a process, as `with_login` gives it."""

    def __init__(self, action: ClusterAction, listeners: Mapping[str, Mapping[str, Any]]) -> None:
        super().__init__(listeners)
        self._ways = {name: OtherHost.to(action, name, one["login"]) for name, one in listeners.items()}

    def tell(self, orders: Mapping[str, Any], seconds: float, width: int | None = None) -> dict[str, Any]:
        """Give the hosts their orders, `width` or all at once. Returns each one's reply, or a Refusal."""
        calls = {
            name: partial(_tell, self._ways[name], name, self[name], order, seconds)
            for name, order in orders.items()
        }
        return each_within(seconds + LOGIN_SECONDS, calls, width=width)


def _tell(host: ClusterAction, name: str, listener: Mapping[str, Any], order: Any, seconds: float) -> Any:
    lines = [listener["control_port"], seconds, listener["control_key"], json.dumps(order), ""]
    command, text = shlex.join(python_command(RELAY, listener["python"])), "\n".join(map(str, lines))
    try:
        done = host._low_level_execute_command(command, sudoable=False, in_data=text.encode())
        return reply_in(done["stdout"])
    except AnsibleError as error:
        raise host.connection_refusal(error) from None
    except ValueError:
        said = done["stderr"].strip().rpartition("\n")[2] or "no reply"
        cause = f"The probe's listener on {name} ended before its work was done: {said}."
        fix = "Keep ssh's ControlPersist on, or set KillUserProcesses=no in the host's logind.conf."
        raise refuse("pairs-unchecked", cause, fix) from None
