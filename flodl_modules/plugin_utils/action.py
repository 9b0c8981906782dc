"""What all our action plugins share: the cluster, module calls, progress and refusals."""

from __future__ import annotations

import gc
import json
import shlex
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleConnectionFailure, AnsibleError
from ansible.plugins.action import ActionBase
from ansible.utils.display import Display

from flodl_deploy.config import HOST_VARIABLES, Cluster, Host, with_inventory
from flodl_deploy.lifetime import end_with_parent

from ..module_utils.base.files import explain_os_error
from ..module_utils.base.findings import Finding, Refusal, damaged_records, record_damaged, refuse
from ..module_utils.base.progress import PROGRESS_MARK
from .connection import accept_sudo_rs, name_socket
from .documentation import documented_options
from .forecast import reported, run_folder
from .hostvars import RESULTS, Hostvars
from .interpreter import Interpreter, lacks_python
from .payloads import BOOTSTRAP, module_input, result_in
from .source_file import cluster_at, config_path, is_lenient

REPLY_LIMIT = 1500


class ClusterAction(ActionBase):
    """Subclasses implement `act`. A refusal fails the task, and is returned under `refusal`."""

    TASK_OPTIONS: Collection[str] | None = None  # where a task may give fewer than the module documents
    _supports_check_mode = True
    task_vars: Mapping[str, Any]  # as Ansible gave them
    variables: Mapping[str, Any]  # the same, with `hostvars` that are quick to read again

    def act(self) -> dict[str, Any]:
        raise NotImplementedError

    def run(self, tmp: None = None, task_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        end_with_parent()
        gc.freeze()  # a collection would make this forked worker copy all that it inherited
        damaged_records.is_collected = True
        super().run(tmp, task_vars)
        self.task_vars = task_vars or {}
        self.variables = {**self.task_vars, "hostvars": Hostvars(self.task_vars["hostvars"])}
        try:
            self.refuse_unknown(self._task.args)
            name_socket(self._connection, self.name)
            accept_sudo_rs(self._connection)
            return reported(
                self._task, self.variables["inventory_hostname"], {"changed": False, **self.act()}
            )
        except Refusal as error:
            refusal = error
        except OSError as error:
            refusal = explain_os_error(error)
        finally:
            self._remove_tmp_path(self._connection._shell.tmpdir)
            for path in sorted(set(damaged_records)):
                Display().warning(f"The control node: {record_damaged(path)}")
        return {"failed": True, "msg": str(refusal), "refusal": refusal.to_json()}

    @classmethod
    def refuse_unknown(cls, given: Collection[str]) -> None:
        """Refuse each option that a task may not give to this module."""
        if not given:
            return
        module = cls.__module__.rpartition(".")[2]
        known = documented_options(module) if cls.TASK_OPTIONS is None else cls.TASK_OPTIONS
        if unknown := sorted(str(name) for name in given if name not in known):
            cause = f"flodl.cluster.{module} takes no option named {', '.join(unknown)}."
            fix = f"Its options are {', '.join(sorted(known))}." if known else "It takes none."
            raise refuse("unknown-key", cause, fix, permanent=True)

    @property
    def name(self) -> str:
        """The host that this task acts on."""
        return str(self._task.delegate_to or self.variables["inventory_hostname"])

    @cached_property
    def config_path(self) -> str | None:
        return config_path(self.variables, self._templar)

    @property
    def has_file(self) -> bool:
        return self.config_path is not None

    @cached_property
    def cluster(self) -> Cluster:
        """The cluster file with the inventory's `flodl_*` variables laid over it."""
        if self.config_path is None:
            fix = "Pass the file as the inventory (-i FILE), or name it with -e flodl_config=FILE."
            raise refuse("no-cluster-file", "This run has no cluster file.", fix, permanent=True)
        return with_inventory(
            cluster_at(self.config_path), self.overrides, self._guests, lenient=is_lenient()
        )

    @property
    def _guests(self) -> list[str]:
        return plain(self.variables["ansible_play_hosts_all"]) if "flodl_baking" in self.variables else []

    @cached_property
    def overrides(self) -> dict[str, dict[str, Any]]:
        """Each host's `flodl_*` variables.

        Were every host's task to read them all, a run would grow with the square of its hosts. So such a
        task takes the others' from the role `cluster`, which leaves out their `flodl_env` and `flodl_join`.
        """
        assert self.config_path
        hostvars, read = self.variables["hostvars"], self.variables.get("flodl_file") or {}
        if read.get("path") == self.config_path and not self._task.run_once:
            known, names = json.loads(read["overrides"]), [self.name, self.variables["inventory_hostname"]]
        else:
            cluster = cluster_at(self.config_path)
            named = [host.name for host in cluster.hosts]
            named = self.variables["groups"]["all"] if cluster.takes_inventory else named
            known, names = {}, [*named, *self._guests]
        for name in dict.fromkeys(map(str, names)):
            if name in hostvars:
                theirs = hostvars[name]
                known[name] = {key: plain(theirs[key]) for key in HOST_VARIABLES if key in theirs}
        return dict(known)

    @property
    def host(self) -> Host:
        return self.host_named(self.name)

    def host_named(self, name: str) -> Host:
        host = self.cluster.host(name)
        if host is None:
            cause = f"{name} is not a host of {self.cluster.path}."
            raise refuse(
                "not-in-cluster", cause, "Add it to the file, or leave it out of the play.", permanent=True
            )
        return host

    @property
    def site_options(self) -> dict[str, Any]:
        """The options that tell a module where the file puts this host's cluster."""
        return {"cluster": self.cluster.name, "host": self.name, "home": self.host.home}

    @property
    def scratch(self) -> Path | None:
        """Where check mode keeps what the cache lacks."""
        return run_folder() / "cache" if self._task.check_mode else None

    def fact(self, host: str, name: str) -> Any:
        """A host's variable or fact as plain data. None where it is unset, or is a skipped task's result."""
        own = name in RESULTS and host == self.variables["inventory_hostname"]
        theirs = self.variables if own else self.variables["hostvars"][host]
        value = theirs[name] if name in theirs else theirs.get("ansible_facts", {}).get(name)
        return None if isinstance(value, Mapping) and value.get("skipped") else plain(value)

    def say(self, text: str, *, host: str | None = None) -> None:
        """Show progress while the task runs."""
        Display().display(f"{PROGRESS_MARK}{host or self.name}: {text}")

    def warn(self, result: dict[str, Any]) -> dict[str, Any]:
        """Show the findings in a module's result."""
        for finding in result.get("findings", ()):
            Display().warning(f"{self.name}: {Finding.from_json(finding)}")
        return result

    def call(self, module: str, **arguments: Any) -> dict[str, Any]:
        """Run one of our modules on the host, for the user who runs its services."""
        result = self.execute(module, self.with_account(arguments))
        for path in result.pop("damaged_records", ()):
            Display().warning(f"{self.name}: {record_damaged(path)}")
        if "refusal" in result:
            raise Refusal.from_json(result["refusal"])
        if result.get("failed"):
            raise _module_refusal(self.name, result)
        result.pop("invocation", None)
        return result

    def with_account(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A module's arguments as they are sent: with the services' user, and without those that are None."""
        user = self.host.user if self.has_file and "user" not in arguments else None
        arguments = {"user": user, "become": self._connection.become is not None, **arguments}
        return {key: value for key, value in arguments.items() if value is not None}

    def execute(self, module: str, arguments: dict[str, Any]) -> dict[str, Any]:
        result = self._execute_once(module, arguments)
        if lacks_python(result) and self.interpreter.search(lambda command: self._shell(command)["stdout"]):
            return self._execute_once(module, arguments)
        return result

    @cached_property
    def interpreter(self) -> Interpreter:
        delegated = self.task_vars.get("ansible_delegated_vars") or {}
        return Interpreter(self.name, delegated.get(self.name, self.task_vars), self._templar.template)

    def _execute_once(self, module: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._launch_module(module, arguments) or self._execute_wrapped(module, arguments)
        except AnsibleError as error:
            if isinstance(error.__cause__, BrokenPipeError) and (failure := self._python_failure()):
                return failure
            raise self.connection_refusal(error) from None

    def _launch_module(self, module: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """Run a module from our own payload. None if Ansible must convert or refuse its arguments."""
        task, shell = self._task, self._connection._shell
        data = module_input(module, plain(arguments), check_mode=bool(task.check_mode), diff=bool(task.diff))
        words = shlex.join([self.interpreter.path, "-c", BOOTSTRAP])
        command = f"{self._compute_environment_string()} {words}".strip()
        if self._connection.is_pipelining_enabled():
            done = self._low_level_execute_command(command, in_data=data)
        else:
            folder = shell.tmpdir or self._make_tmp_path()
            file = self._transfer_data(shell.join_path(folder, f"flodl_{module}"), data)
            self._fixup_perms2([folder, file], self._get_remote_user())
            done = self._low_level_execute_command(f"{command} < {shlex.quote(file)}")
        return result_in(done)

    def _execute_wrapped(self, module: str, arguments: dict[str, Any]) -> dict[str, Any]:
        variables = {**self.interpreter.variables, "ansible_python_interpreter": self.interpreter.path}
        if self._task.delegate_to:
            variables = {**self.task_vars, "ansible_delegated_vars": {self._task.delegate_to: variables}}
        name = f"flodl.cluster.{module}"
        return dict(self._execute_module(name, module_args=arguments, task_vars=variables))

    def _python_failure(self) -> dict[str, Any] | None:
        """Why a host read no module. Ansible calls it unreachable if ssh then takes over 1 ms to end."""
        done = self._shell(shlex.join([*shlex.split(self.interpreter.path), "-c", ""]))
        return {"failed": True, "rc": done["rc"], "module_stderr": done["stderr"]} if done["rc"] else None

    def _shell(self, command: str) -> dict[str, Any]:
        try:
            return dict(self._low_level_execute_command(command))
        except AnsibleError as error:
            raise self.connection_refusal(error) from None

    def connection_refusal(self, error: AnsibleError) -> Refusal:
        said = " ".join(str(error).split())[-REPLY_LIMIT:]
        if "password" in said and self._connection.become and not isinstance(error, AnsibleConnectionFailure):
            fix = "Pass -K and give the right sudo password, or set deploy.become: false."
            return refuse("sudo-failed", f"sudo on {self.name} did not let us in: {said}", fix)
        fix = "Check that the host is up and that `ssh` logs in to it without a prompt (key and known host)."
        return refuse("unreachable", f"Cannot reach {self.name}: {said}", fix)


def _module_refusal(host: str, result: Mapping[str, Any]) -> Refusal:
    """Why a module ended without an answer of its own."""
    output = f"{result.get('module_stdout', '')}\n{result.get('module_stderr', '')}".strip()[-REPLY_LIMIT:]
    said = f"{result.get('msg', '')} {output}".strip()
    if "No space left on device" in said or "No usable temporary directory" in said:
        return refuse(
            "disk-full", f"{host} has no room for a temporary file.", "Free some space in /tmp.", log=output
        )
    if "sudoers" in said or "sudo:" in said or "sudo-rs:" in said or "may not run sudo" in said:
        fix = "Have an admin grant this user sudo, or set deploy.become: false."
        return refuse("sudo-failed", f"sudo on {host} did not let us in: {output}", fix)
    if lacks_python(result):
        fix = (
            "Install Python 3.9 or newer there (on Rocky 8: `sudo dnf install python3.12`), "
            "or name one with ansible_python_interpreter. "
            "Python 3.8 will do if the control node has ansible-core 2.19: pip install 'ansible-core<2.20'."
        )
        return refuse("no-python", f"{host} has no usable python3: {output or said}", fix)
    return refuse(
        "module-failed", f"A step failed on {host}: {result.get('msg')}", "See its output.", log=output
    )


def plain(value: Any) -> Any:
    """Ansible's lazy and tagged values as ordinary JSON data."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, float) else "".join(str(value))
