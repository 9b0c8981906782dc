"""The commands that are timed, each with a way to read from its output what it changed."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from flodl_modules.plugin_utils.connection import SHARED_CONNECTIONS
from tests.bed import Host
from tests.probe.support import BIN, REPOSITORY, command_env

from .lab import Lab


@dataclass(frozen=True)
class Tool:
    name: str
    argv: Sequence[str | Path]
    hosts: Sequence[Host]
    changes: Callable[[str], dict[str, int]]  # by host, of those that the output says are done


def environment(lab: Lab) -> dict[str, str]:
    """One ansible.cfg, the clone's, gives every Ansible command the same forks and pipelining."""
    return command_env(
        ANSIBLE_CONFIG=str(REPOSITORY / "ansible.cfg"),
        ANSIBLE_LOCAL_TEMP=str(lab.folder / "ansible"),
        FLODL_HOME=str(lab.folder / "control"),
        LANG="C.UTF-8",
    )


def playbook(file: Path, hosts: Sequence[Host]) -> Tool:
    return Tool(
        "ansible-playbook", [BIN / "ansible-playbook", REPOSITORY / "deploy.yml", "-i", file], hosts, _recap
    )


def up(file: Path, hosts: Sequence[Host]) -> Tool:
    def changes(output: str) -> dict[str, int]:
        return {row["host"]: int(row["changed"]) for row in json.loads(output)["hosts"]}

    return Tool("fdl-deploy up", [BIN / "fdl-deploy", "up", "--json", "-f", file], hosts, changes)


def ping(lab: Lab, hosts: Sequence[Host]) -> Tool:
    def changes(output: str) -> dict[str, int]:
        return dict.fromkeys(re.findall(r"^(\S+) \| SUCCESS", output, re.M), 0)

    return Tool("ping", [BIN / "ansible", "all", "-m", "ping", *_reaching(lab, hosts)], hosts, changes)


def _reaching(lab: Lab, hosts: Sequence[Host]) -> list[str]:
    """The savings that our inventory plugin makes: shared connections, no compression, no discovery."""
    settings = {
        "ansible_python_interpreter": "python3",
        "ansible_ssh_args": SHARED_CONNECTIONS,
        "ansible_ssh_common_args": f"-F {lab.bed.ssh_config}",
    }
    return ["-i", "".join(f"{host.name}," for host in hosts), "-e", json.dumps(settings)]


def _recap(output: str) -> dict[str, int]:
    rows = re.findall(r"^(\S+)\s+: ok=\d+\s+changed=(\d+)", output, re.M)
    return {host: int(count) for host, count in rows}
