"""The limit on locked memory of an agent that runs from before its unit had none."""

import resource
import subprocess

from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.site import Site
from flodl_modules.module_utils.system import services


def test_a_running_agents_limit_is_lifted_without_a_restart(tmp_path, monkeypatch):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    monkeypatch.setattr(services, "UNLIMITED", (hard, hard))  # more needs a right that a container may lack
    site = Site("c", "h", service_account(None), Layout(tmp_path))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as agent:
        resource.prlimit(agent.pid, resource.RLIMIT_MEMLOCK, (0, hard))
        write_atomically(tmp_path / "systemctl", f'#!/bin/sh\n[ "$1" = show ] && echo {agent.pid}\n', 0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

        services.Units(site, services.SYSTEM)._lift_memlock("join")

        assert resource.prlimit(agent.pid, resource.RLIMIT_MEMLOCK) == (hard, hard)
