"""Putting a host behind a NAT router, and watching what crosses the bed's switch."""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from .bed import Bed
from .host import Host
from .process import OWN_ENV, StrPath, capture, tool, wait_until

ROUTER_INSIDE, INSIDE = "192.168.77.1", "192.168.77.2"
_RULES = """
table ip router {
    chain out { type nat hook postrouting priority 100; oifname "eth0" masquerade random; }
    chain through {
        type filter hook forward priority 0; policy drop;
        iifname "lan" accept
        ct state established,related accept
    }
}
"""


def put_behind_nat(bed: Bed, host: Host, router: Host) -> None:
    """Move the host's cable to the router, until either reboots. ssh then jumps through the router."""
    host.run("ip link delete eth0")
    cable = ["link", "add", "lan", "type", "veth", "peer", "name", "eth1", "netns", str(host.power.pid)]
    capture(["nsenter", f"--target={router.power.pid}", "--net", "ip", *cable])
    router.run(
        f"set -e; ip address add {ROUTER_INSIDE}/24 dev lan; ip link set lan up; "
        "echo 1 >/proc/sys/net/ipv4/ip_forward; nft -f -",
        input=_RULES,
    )
    host.run(
        f"set -e; ip address add {INSIDE}/24 dev eth1; ip link set eth1 up; "
        f"ip route add default via {ROUTER_INSIDE}"
    )
    with bed.ssh_config.open("a") as config:
        config.write(
            f"Host {host.name}\nHostName {INSIDE}\nHostKeyAlias {host.name}\nProxyJump {router.name}\n"
        )


class Capture:
    def __init__(self, file: Path) -> None:
        self._file = file

    def packets(self, expression: str) -> list[str]:
        """One line for each packet that tcpdump's filter matches."""
        return capture(["tcpdump", "-Z", "root", "-qnr", self._file, expression]).stdout.splitlines()


def capturing(bed: Bed, file: Path) -> contextlib.AbstractContextManager[Capture]:
    """The headers of all that crosses the switch, to be read after the block."""
    return _tcpdump(bed.command([tool("tcpdump"), "-i", "switch", "-s", "96"]), file)


def capturing_on(host: Host, file: Path) -> contextlib.AbstractContextManager[Capture]:
    """Whole packets on all of the host's interfaces, loopback included."""
    inside = [tool("nsenter"), f"--target={host.power.pid}", "--net"]
    return _tcpdump([*inside, tool("tcpdump"), "-i", "any", "-s", "65535"], file)


@contextlib.contextmanager
def _tcpdump(start: Sequence[StrPath], file: Path) -> Iterator[Capture]:
    file.unlink(missing_ok=True)
    command = [*start, "-Z", "root", "--immediate-mode", "-U", "-B", "65536", "-w", file]
    with subprocess.Popen(command, env=OWN_ENV, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(file.exists, "tcpdump to start")
            yield Capture(file)
        finally:
            process.terminate()
