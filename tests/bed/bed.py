"""A set of hosts, and the control side from which they can be reached."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from . import cgroups, image, network
from .host import Host
from .power import Bind, Rack
from .process import OWN_ENV, BedError, StrPath, capture, own_program, tool
from .requirements import unavailable

_SSH_CONFIG = """\
User root
IdentityFile "{key}"
IdentitiesOnly yes
UserKnownHostsFile "{known_hosts}"
StrictHostKeyChecking yes
BatchMode yes
"""
# Every bed has an h1, so Ansible would take another bed's ssh master for its own if they shared a folder.
_CONTROL_MOUNTS = '"$0" --bind "$1/hosts" /etc/hosts && "$0" --bind "$1/masters" "$2" && shift 2 && exec "$@"'


class Bed:
    """Hosts h1..hN with users root and op, for the length of a `with` block.

    `binds` maps a path on the hosts to the path on this machine that shows there, read-only.
    Each path in `shared` is one writable folder, owned by op, that all hosts have in common.
    """

    key: Path
    known_hosts: Path
    ssh_config: Path

    def __init__(
        self, count: int, binds: Mapping[StrPath, StrPath] | None = None, shared: Sequence[StrPath] = ()
    ) -> None:
        if not 0 < count < network.CONTROL_NUMBER:
            raise ValueError(f"A bed holds 1 to {network.CONTROL_NUMBER - 1} hosts, not {count}")
        self.hosts: list[Host] = []
        self._count = count
        self._shared = shared
        self._binds = [
            Bind(os.fspath(target), os.path.realpath(source, strict=True), writable=False)
            for target, source in (binds or {}).items()
        ]
        self._masters = Path.home() / ".ansible/cp"

    def __enter__(self) -> Self:
        if reason := unavailable():
            raise BedError(reason)
        with contextlib.ExitStack() as stack:
            self._rack = stack.enter_context(self._kept_rack())
            self.hosts = [Host(self._rack, number) for number in range(1, self._count + 1)]
            self._prepare_control_side()
            self._prepare_disks()
            stack.callback(self._switch_off)
            for host in self.hosts:
                host.power.on()
            for host in self.hosts:
                host.power.wait_until_ready()
            self._teardown = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._teardown.close()

    def __getitem__(self, name: str) -> Host:
        return {host.name: host for host in self.hosts}[name]

    def command(self, argv: Sequence[StrPath]) -> list[str]:
        """Wrap `argv` to run on the control side, with the caller's files, folder, environment and pid."""
        wrapped = [
            *cgroups.joining(self._rack.cgroup / "control"),
            *(tool("nsenter"), f"--target={self._rack.switch.pid}", "--net"),
            *(tool("unshare"), "--mount"),
            *("/bin/sh", "-c", _CONTROL_MOUNTS, tool("mount"), self._rack.folder, self._masters),
            *argv,
        ]
        return [os.fspath(word) for word in wrapped]

    def run(
        self,
        argv: Sequence[StrPath],
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        input: str | None = None,
        timeout: float = 300,
    ) -> subprocess.CompletedProcess[str]:
        """Run `argv` on the control side and capture its output, whatever its exit status."""
        return capture(self.command(argv), env=env, cwd=cwd, input=input, timeout=timeout, check=False)

    @contextlib.contextmanager
    def _kept_rack(self) -> Iterator[Rack]:
        """A folder, a cgroup and a network, all of which the keeper removes afterwards."""
        parent = cgroups.current()
        assert parent is not None
        folder = Path(tempfile.mkdtemp(prefix="bed-")).resolve()
        group = parent / folder.name
        argv = ["unshare", "--mount", "--net", *own_program("keeper", folder, group)]
        pipe = subprocess.PIPE
        keeper = subprocess.Popen(
            argv, env=OWN_ENV, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        )
        try:
            assert keeper.stdout
            if not keeper.stdout.readline():
                raise BedError("The bed did not start")
            for member in ("control", "launchers"):
                (group / member).mkdir()
            yield Rack(folder, group, network.Switch(keeper.pid), [*self._binds, *self._shared_binds(folder)])
        finally:
            _, errors = keeper.communicate("\n", timeout=120)
            if keeper.returncode != 0:
                raise BedError(f"The bed's keeper failed:\n{errors}")

    def _shared_binds(self, folder: Path) -> list[Bind]:
        return [
            Bind(os.fspath(target), f"{folder}/ram/shared/{index}", writable=True)
            for index, target in enumerate(self._shared)
        ]

    def _prepare_control_side(self) -> None:
        folder = self._rack.folder
        self.key = folder / "key"
        self.known_hosts = folder / "known_hosts"
        self.ssh_config = folder / "ssh_config"
        self.ssh_config.write_text(_SSH_CONFIG.format(key=self.key, known_hosts=self.known_hosts))
        (folder / "hosts").write_text(f"{network.hosts_file(self._count)}127.0.0.1 {socket.gethostname()}\n")
        (folder / "hosts").chmod(0o644)
        (folder / "masters").mkdir(mode=0o700)
        self._masters.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._rack.switch.create()

    def _prepare_disks(self) -> None:
        # The RAM disk is mounted in the keeper's namespace alone.
        ram = image.Layer(Path(f"/proc/{self._rack.switch.pid}/root{self._rack.folder}/ram"))
        public_key = image.generate_key(self.key)
        image.build_base(
            ram.folder("base"), public_key=public_key, hosts_file=network.hosts_file(self._count)
        )
        for index in range(len(self._shared)):
            image.give_to_op(ram.folder(f"shared/{index}"))
        with self.known_hosts.open("w") as known_hosts:
            for host in self.hosts:
                ram.folder(f"{host.name}/work")
                host_key = image.build_disk(ram.folder(f"{host.name}/disk"), host.name)
                known_hosts.write(f"{host.name},{host.address} {host_key}")

    def _switch_off(self) -> None:
        for host in self.hosts:
            host.power.off()
        for host in self.hosts:
            host.power.wait_until_off()
