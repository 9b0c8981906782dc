"""The base of the actions that install on a host: they fill a module's options in from the plan."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

from ansible.errors import AnsibleError

from flodl_deploy.planning.records import HostPlan, Plan

from ..module_utils.base.findings import refuse
from ..module_utils.base.records import Survey
from .action import ClusterAction, plain
from .transfer import Uploader


class SiteAction(ClusterAction):
    """By itself it runs the module `MODULE` with the task's own options."""

    MODULE = ""

    def act(self) -> dict[str, Any]:
        return self.on_site()

    def on_site(self, **arguments: Any) -> dict[str, Any]:
        site = (
            {"cluster": self.cluster.name, "host": self.name, "home": self.host.home} if self.has_file else {}
        )
        return self.call(self.MODULE, **{**site, **arguments, **plain(self._task.args)})

    @cached_property
    def plan(self) -> Plan:
        if "flodl_plan" not in self.variables:
            fix = "Run the role flodl.cluster.plan first."
            raise refuse("no-plan", "This task needs the cluster's plan.", fix, permanent=True)
        return cast(Plan, self.fact(self.name, "flodl_plan"))

    @property
    def work(self) -> HostPlan:
        """What the plan has for this host to do; nothing, if it runs no service."""
        return self.plan["hosts"].get(self.name, {})

    @cached_property
    def survey(self) -> Survey:
        return cast(Survey, self.fact(self.name, "flodl_survey"))

    def uploader(self, login: Mapping[str, Any]) -> Uploader:
        """`login` names the host's `python` and `user`, as a survey does."""
        stall = self.cluster.stall_timeout
        return Uploader(self._execute, python=login["python"], user=login["user"], stall=stall)

    def _execute(self, command: str, data: bytes) -> dict[str, Any]:
        # At -vvv Ansible would print the reply, which may be the token.
        context = self._connection._play_context
        shown, context.no_log = context.no_log, True
        try:
            return dict(self._low_level_execute_command(command, in_data=data))
        except AnsibleError as error:
            raise self.connection_refusal(error) from None
        finally:
            context.no_log = shown
