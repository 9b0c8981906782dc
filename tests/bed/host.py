"""What a test can do to one host."""

import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from . import cgroups, network
from .image import Layer
from .power import Power, Rack
from .process import PATIENCE, WITHOUT_KERNEL_RIGHTS, BedError, StrPath, capture

# As much of a login as `systemctl --user` needs, without opening a session that would start the manager.
_LOGIN = "umask 022; cd ~ 2>/dev/null; export XDG_RUNTIME_DIR=/run/user/$UID LANG=C.UTF-8; "


class SavedDisk(NamedTuple):
    folder: Path  # All that the host wrote, for as long as the bed lasts.
    layers: list[str]


class Host:
    def __init__(self, rack: Rack, number: int) -> None:
        self.power = Power(rack, number)
        self.name = self.power.name
        self.address = network.address(number)
        self._number = number
        self._switch = rack.switch
        self._ram = Path(f"/proc/{rack.switch.pid}/root{rack.folder}/ram")

    def __repr__(self) -> str:
        return f"<Host {self.name}>"

    def run(
        self,
        shell_script: str,
        *,
        user: str = "root",
        check: bool = True,
        input: str | None = None,
        timeout: float = PATIENCE,
    ) -> subprocess.CompletedProcess[str]:
        """Run a bash script (no `set -e`) in the user's home. It uses no ssh, so it works during a cut."""
        return capture(self.command(shell_script, user=user), input=input, timeout=timeout, check=check)

    def command(self, shell_script: str, *, user: str = "root") -> list[StrPath]:
        """The command line with which `run` runs the script."""
        if self.power.pid is None:
            raise BedError(f"{self.name} is off")
        return [
            *cgroups.joining(self.power.cgroup / "init.scope"),
            *("nsenter", f"--target={self.power.pid}", "--all"),
            *WITHOUT_KERNEL_RIGHTS,
            *(f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"),
            *("/bin/bash", "-c", _LOGIN + shell_script),
        ]

    def write(self, path: StrPath, text: str, mode: int = 0o644) -> None:
        """Write a file as root, creating its parents. A link at that path is replaced, not followed."""
        parent, file = shlex.quote(str(PurePosixPath(path).parent)), shlex.quote(str(path))
        self.run(f"mkdir -p {parent} && rm -f {file} && cat >{file} && chmod {mode:o} {file}", input=text)

    def hide(self, *glob_patterns: str) -> None:
        """Delete whatever matches from this host's disk. A pattern may match nothing."""
        patterns = shlex.join(glob_patterns)
        self.run(f"IFS=; set -- {patterns}; rm -rf --one-file-system -- $@")

    def grant_sudo(self, user: str, password: str) -> None:
        """Let the user run anything through sudo, after giving this password."""
        self.run("chpasswd", input=f"{user}:{password}\n")
        self.write(f"/etc/sudoers.d/{user}", f"{user} ALL=(ALL:ALL) ALL\n", 0o440)

    def kill(self) -> None:
        """Lose power. The cable goes first, so that no peer is told that its connection has closed."""
        self._switch.unplug(self._number)
        self.power.off()
        self.power.wait_until_off()

    def boot(self) -> None:
        """Start again from the same disk, and return once sshd is up."""
        self.power.on()
        self.power.wait_until_ready()

    def reboot(self) -> None:
        """Shut down cleanly, start again, and return once sshd is up."""
        boot = self.power.boots
        self.run("systemctl reboot", check=False)  # The shutdown may kill systemctl itself.
        self.power.wait_until_ready(after_boot=boot)

    def save(self) -> SavedDisk:
        """Shut down cleanly and keep the disk. The host can boot again only after `clone`."""
        self.run("systemctl poweroff", check=False)
        self.power.wait_until_off()
        layer = f"{self.name}-saved-{self.power.boots}"
        (self._ram / self.name / "disk").rename(self._ram / layer)
        return SavedDisk(self._ram / layer, [layer, *self.power.saved])

    def clone(
        self,
        disk: SavedDisk,
        files: Mapping[str, str] | None = None,
        credentials: Mapping[str, str] | None = None,
    ) -> None:
        """Boot from a copy of a saved disk, and return once sshd is up. The host keeps only its address.

        `files` are written first, for root alone, as a cloud's agent would. `credentials` go to systemd.
        """
        self.kill()
        shutil.rmtree(self._ram / self.name)
        Layer(self._ram / self.name).folder("work")
        own = Layer(self._ram / self.name / "disk")
        for path, text in (files or {}).items():
            own.write(path.lstrip("/"), text, 0o600)
        self.power.saved, self.power.credentials = disk.layers, dict(credentials or {})
        self.boot()

    def cut(self) -> None:
        """Silently drop all traffic to and from this host until `heal`, across boots too."""
        self._switch.isolate(self._number)

    def heal(self) -> None:
        self._switch.rejoin(self._number)
