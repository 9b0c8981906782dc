"""Reboots a host whose new driver needs that, if the file allows it and no job depends on the host."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from flodl_modules.module_utils.base.findings import WARNING, Finding, refuse
from flodl_modules.module_utils.drivers.ensure import boot_id
from flodl_modules.plugin_utils.forecast import run_folder

from . import drivers

BOOT_WAIT = 1200  # seconds. A server with eight GPUs may take a quarter of an hour.


class ActionModule(drivers.ActionModule):
    def act(self) -> dict[str, Any]:
        assert self.cluster.drivers
        if self._task.check_mode:
            return {"changed": True, "steps": ["reboot" + " by hand" * (not self.cluster.drivers.reboot)]}
        # It exists from a host's reboot until its driver has loaded, so any failure leaves it there.
        unfinished = run_folder() / "rebooting"
        if unfinished.exists():
            cause = f"Its driver needs a reboot, and that of {unfinished.read_text()} has just gone wrong."
            raise refuse("reboot-needed", cause, "Mend that host, and deploy again.")
        found = self.converge()  # the others' reboots took minutes, in which a job may have begun
        if not found["reboot"]:
            return self.warn(found)
        if found["controls"] and (user := self._dependant()):
            cause = f"Its driver needs a reboot, and its controller may be serving a job on {user}."
            fix = "Deploy the whole cluster again when no job runs. `fdl-deploy down` stops it."
            Display().warning(f"{self.name}: {Finding('driver-pending', cause, fix, WARNING)}")
            return {}
        is_control_node = self._connection.transport == "local" or found["boot"] == boot_id()
        if is_control_node or not self.cluster.drivers.reboot:
            fix = "Reboot it and deploy again" + (
                "." if is_control_node else ", or set deploy.drivers.reboot."
            )
            raise refuse("reboot-needed", "The new GPU driver is installed, and only a reboot loads it.", fix)
        found = self.converge(rebooting=True)  # from this look on, its agents begin no job
        if not found["reboot"]:
            return self.warn(found)
        unfinished.write_text(self.name)
        self.say("rebooting to load its driver")
        self._reboot()
        if self.converge()["reboot"]:
            cause = "After a reboot, another kernel module than the installed driver's still holds the GPUs."
            raise refuse("driver-failed", cause, "See `lsmod` there, and rebuild its initramfs.")
        unfinished.unlink()
        return {"changed": True, "steps": ["reboot"]}

    def _dependant(self) -> str | None:
        """Another host that runs a job, or that this run cannot see."""
        for other in (host.name for host in self.cluster.hosts if host.name != self.name):
            playing = other in self.variables["ansible_play_hosts"]
            if not playing or self.fact(other, "flodl_drivers_lacking").get("job", "unknown"):
                return other
        return None

    def _reboot(self) -> None:
        task = self._task.copy()
        task.args = {"reboot_timeout": BOOT_WAIT, "msg": "flodl-deploy reboots to load the GPU driver"}
        shared = self._shared_loader_obj
        action = shared.action_loader.get(
            "ansible.builtin.reboot",
            task,
            self._connection,
            self._play_context,
            self._loader,
            self._templar,
            shared,
        )
        result = action.run(task_vars={**self.task_vars, "ansible_python_interpreter": self.interpreter.path})
        if result.get("failed"):
            raise refuse(
                "unreachable", f"{self.name} did not reboot: {result.get('msg')}", "See its console."
            )
