"""The preparation of stock.yml in pyinfra. It needs the data far, archive, build and token."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyinfra import host, inventory
from pyinfra.api import OperationError, operation
from pyinfra.facts.files import Directory, File
from pyinfra.facts.git import GitBranch
from pyinfra.facts.server import Command
from pyinfra.operations import apt, files, git, server, systemd

PEER, ROOT = "pyinfra", "/opt/pyinfra"
HERE = Path(__file__).parent
workers = [one for one in inventory if one.name != host.data.far]


def template(name: str, dest: str, mode: str = "644") -> Any:
    values = {"far": host.data.far, "token": host.data.token, "member": f"{PEER}-{host.name}"}
    return files.template(
        str(HERE / f"{name}.j2"),
        dest,
        mode=mode,
        create_remote_dir=False,
        peer=PEER,
        root=ROOT,
        port=21338,
        **values,
    )


def keep_running(name: str, *causes: Any) -> None:
    unit = template(f"{name}.service", f"/etc/systemd/system/{PEER}-{name}.service")
    changed = lambda: any(cause.did_change() for cause in (unit, *causes))  # noqa: E731
    systemd.service(f"{PEER}-{name}", restarted=True, daemon_reload=True, _if=changed)
    systemd.service(f"{PEER}-{name}", enabled=True)


@operation()
def authorize() -> Iterator[Any]:
    """An operation, so that the keys are read after they were made."""
    keys = [one.get_fact(Command, f"cat {ROOT}/key.pub") for one in workers]
    yield from files.block._inner("/home/op/.ssh/authorized_keys", keys, marker=f"# {{mark}} {PEER}")


@operation()
def await_members() -> Iterator[Any]:
    for _ in range(30):
        members = json.loads(host.get_fact(Command, "curl -s http://127.0.0.1:1337/state.json"))["members"]
        if {f"{PEER}-{one.name}" for one in workers} <= {member["host"] for member in members}:
            return
        time.sleep(1)
    raise OperationError("The launcher does not list every host.")
    yield


if host.name != host.data.far:
    host.get_fact(Command, "nvidia-smi -L")
    apt.packages(["gcc", "git", "sshfs", "unzip"])
    if host.get_fact(Directory, f"{ROOT}/data") is None:  # once mounted, it is the far end's
        files.directory(f"{ROOT}/data")
    if not host.get_fact(File, f"{ROOT}/key"):
        server.shell(f"ssh-keygen -q -t ed25519 -N '' -f {ROOT}/key")

# On every host, since pyinfra orders operations only by the hosts that they have in common.
authorize(_if=lambda: host.name == host.data.far)

if host.name != host.data.far:
    template("ssh_config", f"{ROOT}/ssh_config")
    if not host.get_fact(File, f"{ROOT}/libtorch/lib/libtorch.so"):
        files.download(host.data.archive, f"{ROOT}/libtorch.zip")
        files.unarchive(f"{ROOT}/libtorch.zip", ROOT, remote_src=True)
    built = []
    if host.get_fact(GitBranch, f"{ROOT}/source") != "v1":  # git.repo would check a tag out in every run
        env = {"GIT_SSH_COMMAND": f"ssh -F {ROOT}/ssh_config", "LIBTORCH_PATH": f"{ROOT}/libtorch"}
        git.repo("far:/home/op/train", f"{ROOT}/source", branch="v1", _env=env, _parallel=8)
        built = [server.shell(host.data.build, _chdir=f"{ROOT}/source", _env=env)]
    keep_running("data")
    keep_running("agent", *built, template("agent.sh", f"{ROOT}/agent.sh", "700"))

await_members(_if=lambda: host.name == host.data.far)
