"""Decides, before anything changes, whether a host may be baked and sealed."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from flodl_deploy.access.far_end import trusted_here
from flodl_deploy.config import Ssh, unsupported
from flodl_deploy.ssh import ssh_arguments
from flodl_deploy.workloads import app_upload
from flodl_modules.module_utils.base.findings import WARNING, Finding, Refusal
from flodl_modules.module_utils.image.builder import marks
from flodl_modules.module_utils.image.record import AS_IT_IS, host_of
from flodl_modules.plugin_utils.site_action import ImageAction


class ActionModule(ImageAction):
    TASK_OPTIONS = ("seal", "this_machine")

    def act(self) -> dict[str, Any]:
        if findings := unsupported(self.cluster):
            raise Refusal(findings, permanent=True)
        if self.flag("seal"):
            self.check_sealable()
        spared = marks() if self.flag("seal") and not self.flag("this_machine") else None
        app = app_upload(self.cluster, self.say, check=self._task.check_mode)
        found = self.call("builder", **self.site(), app=app.sha256, control=spared)
        self.design.check()
        variants = [self._variant(name) for name in self.design.variants]
        host_keys, warnings = self._host_keys()
        for finding in (*self.design.warnings(), *warnings):
            Display().warning(f"{self.name}: {finding}")
        return {
            **found,
            "variants": variants,
            "host_keys": host_keys,
            "ansible_facts": {"flodl_report": {"system": found["system"]}},
        }

    def _variant(self, name: str) -> dict[str, Any]:
        """Each libtorch has a pointer of its own during the bake, and none is active before a boot."""
        has_libtorch = "libtorch" in self.cluster.traits.parts and name != AS_IT_IS
        return {
            "name": name,
            "host": host_of(name),
            "libtorch": name if has_libtorch else "",
            "case": host_of(name) if has_libtorch else "",
        }

    def _host_keys(self) -> tuple[dict[str, list[str]], list[Finding]]:
        """Those that the control node trusts. No far end is called."""
        keys, warnings = {}, {}
        for need in self.design.access:
            far, known = need.remote, self.cluster.host(need.remote.host)
            ssh = known.ssh if known and known.ssh and not far.port else Ssh(far.host, far.user, far.port)
            keys[str(need.purpose)] = sorted(trusted_here(ssh_arguments(self.cluster, ssh)))
            if not keys[need.purpose]:
                cause = f"The control node does not know the host key of {far.host}, so the image lacks it."
                fix = "Log in there once and bake again, or give each clone a `known_hosts` input."
                warnings[far.host] = Finding("far-key-unknown", cause, fix, WARNING)
        return keys, list(warnings.values())
