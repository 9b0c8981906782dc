"""The bases of the actions that install on a host or bake it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from ansible.errors import AnsibleError
from ansible.module_utils.parsing.convert_bool import boolean

from flodl_deploy.image.design import Design, check_sealable
from flodl_deploy.planning.records import HostPlan, Plan
from flodl_deploy.supply.requirements import Needs
from flodl_deploy.supply.target import Target
from flodl_deploy.supply.wheelhouses import Wheelhouses

from ..module_utils.base.findings import refuse
from ..module_utils.base.progress import Meter
from ..module_utils.base.records import Survey
from .action import ClusterAction, plain
from .source_file import cluster_at
from .transfer import Uploader


class SiteAction(ClusterAction):
    """By itself it runs the module `MODULE` with the task's own options."""

    MODULE = ""

    def act(self) -> dict[str, Any]:
        return self.on_site()

    def on_site(self, **arguments: Any) -> dict[str, Any]:
        site = self.site_options if self.has_file else {}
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

    def pipeline_at(self, position: int) -> Plan:
        """The plan of the pipeline that has this position in the host's manifest."""
        return self.plan["pipelines"][self.work["pipelines"][position]]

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


def target_of(action: ClusterAction, host: str) -> Target:
    """The platform for which a probed host's wheels are chosen."""
    return Target.of_host(host, action.fact(host, "flodl_report")["system"])


def build_environment(
    action: SiteAction, needs: Needs, site: Mapping[str, Any], gpus: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """`site` holds the module's cluster, host and home. The built torch must drive `gpus`."""
    cluster, survey = action.cluster, action.survey
    gather = Wheelhouses.for_variant if "flodl_builder" in action.variables else Wheelhouses.for_host
    wheelhouse = gather(Wheelhouses(cluster, action.say), target_of(action, action.name), needs)
    uploads = [*wheelhouse.wheels, *filter(None, [wheelhouse.python])]
    what = "sending wheels and a standalone Python" if wheelhouse.python else "sending wheels"
    meter = Meter(action.say, what, sum(upload.size for upload in uploads))
    action.uploader(survey).send(survey["home"]["incoming"], uploads, meter.advance)
    action.say(f"building the environment {needs.name}")
    recipe = {
        "name": needs.name,
        "requirements": [*needs.requirements, *wheelhouse.own],
        "imports": needs.imports,
        "wheels": {wheel.name: wheel.sha256 for wheel in wheelhouse.wheels},
        "torch": wheelhouse.torch,
        "python": wheelhouse.python.sha256 if wheelhouse.python else None,
        "constraints": needs.terms.for_uv,
        "gpus": list(gpus),
    }
    options = {
        "index": list(cluster.supply.index),
        "env": dict(action.host.env),
        "stall": cluster.stall_timeout,
    }
    return action.call("environment", **{**options, **site}, recipe=recipe)


class ImageAction(SiteAction):
    @cached_property
    def design(self) -> Design:
        return Design(self.cluster, self.host, self.say, self.scratch)

    @cached_property
    def builder(self) -> dict[str, Any]:
        if "flodl_builder" not in self.variables:
            fix = "Run the role flodl.cluster.image."
            raise refuse("no-plan", "This task needs the result of the bake's first.", fix, permanent=True)
        return dict(self.fact(self.name, "flodl_builder"))

    def flag(self, name: str) -> bool:
        try:
            return bool(boolean(self._task.args.get(name, False)))
        except TypeError:
            cause = f"{name} is {self._task.args[name]!r}."
            raise refuse("bad-value", cause, "Use true or false.", permanent=True) from None

    def check_sealable(self) -> None:
        playing = [str(name) for name in self.variables["ansible_play_hosts_all"]]
        as_written = cluster_at(str(self.cluster.path))  # without the hosts that it takes from the inventory
        check_sealable(as_written, playing, limited="ansible_limit" in self.variables)

    def site(self) -> dict[str, Any]:
        return {"cluster": self.cluster.name, "home": self.host.home}
