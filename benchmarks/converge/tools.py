"""The commands that are timed, each with a way to read from its output what it changed."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from flodl_modules.plugin_utils.connection import SHARED_CONNECTIONS
from tests.bed import Host
from tests.probe.support import BIN, REPOSITORY, command_env

from .lab import BUILD, TOKEN, Lab

PEERS = Path(__file__).parent / "peers"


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


def playbook(file: Path, hosts: Sequence[Host], name: str = "ansible-playbook") -> Tool:
    return Tool(name, [BIN / "ansible-playbook", REPOSITORY / "deploy.yml", "-i", file], hosts, _recap)


def up(file: Path, hosts: Sequence[Host]) -> Tool:
    def changes(output: str) -> dict[str, int]:
        return {row["host"]: int(row["changed"]) for row in json.loads(output)["hosts"]}

    return Tool("fdl-deploy up", [BIN / "fdl-deploy", "up", "--json", "-f", file], hosts, changes)


def ping(lab: Lab, hosts: Sequence[Host]) -> Tool:
    def changes(output: str) -> dict[str, int]:
        return dict.fromkeys(re.findall(r"^(\S+) \| SUCCESS", output, re.M), 0)

    return Tool("ping", [BIN / "ansible", "all", "-m", "ping", *_reaching(lab, hosts)], hosts, changes)


def stock(lab: Lab, hosts: Sequence[Host]) -> Tool:
    argv = [
        BIN / "ansible-playbook",
        PEERS / "stock.yml",
        *_reaching(lab, hosts),
        "-e",
        json.dumps(_given(lab)),
    ]
    return Tool("stock modules", argv, hosts, _recap)


def pyinfra(lab: Lab, hosts: Sequence[Host], program: Path) -> Tool:
    """With --yes it goes through the operations once, and shows no plan first."""

    def changes(output: str) -> dict[str, int]:
        operations = json.loads(output)["results"]["operations"]
        done = {name for one in operations for name in (*one["success"], *one["no_change"])}
        return {name: sum(name in one["success"] for one in operations) for name in done}

    data = {
        **_given(lab),
        "ssh_user": "root",
        "ssh_key": str(lab.bed.key),
        "ssh_known_hosts_file": str(lab.bed.known_hosts),
    }
    inventory = lab.folder / "inventory.py"
    inventory.write_text(f"lab = {([host.name for host in (*hosts, lab.far)], data)!r}\n")
    return Tool(
        "pyinfra", [program, "--yes", "--json", inventory, PEERS / "pyinfra_deploy.py"], hosts, changes
    )


def _given(lab: Lab) -> dict[str, str]:
    return {
        "far": lab.far.name,
        "archive": lab.mirror + quote(lab.archive_path),
        "build": BUILD,
        "token": TOKEN,
    }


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
