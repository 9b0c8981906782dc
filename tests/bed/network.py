"""The bridge that joins the control side and the hosts."""

import contextlib
import subprocess

from .process import capture

# 198.18.0.0/15 is set aside for testing (RFC 2544).
CONTROL_NUMBER = 254

# ARP crosses a cut. Without it peers would soon be told "no route to host" instead of hearing nothing.
_PARTITIONS = """
table bridge partitions {
    set isolated { type ifname; }
    chain sent { type filter hook prerouting priority 0; iifname @isolated ether type != arp drop; }
    chain received { type filter hook postrouting priority 0; oifname @isolated ether type != arp drop; }
}
"""


def address(number: int) -> str:
    return f"198.18.0.{number}"


def _hardware_address(number: int) -> str:
    """Fixed, so that peers' ARP caches stay right when a host boots again."""
    return f"02:00:c6:12:00:{number:02x}"


def hosts_file(count: int) -> str:
    names = {"127.0.0.1": "localhost", address(CONTROL_NUMBER): "ctl"}
    names |= {address(number): f"h{number}" for number in range(1, count + 1)}
    return "".join(f"{ip} {name}\n" for ip, name in names.items())


def _configure(pid: int, *commands: str) -> None:
    capture(["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"], input="\n".join(commands) + "\n")


def _bring_up(pid: int, device: str, number: int) -> None:
    _configure(
        pid,
        f"link set {device} address {_hardware_address(number)} addrgenmode none",
        f"address add {address(number)}/24 dev {device}",
        f"link set {device} up",
        "link set lo up",
    )


class Switch:
    """A bridge in the network namespace of process `pid`. Host number N hangs on its port N."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def create(self) -> None:
        _configure(self.pid, "link add switch type bridge")
        _bring_up(self.pid, "switch", CONTROL_NUMBER)
        self._filter(_PARTITIONS)

    def plug(self, number: int, host_pid: int) -> None:
        _configure(
            self.pid,
            f"link add port{number} type veth peer name eth0 netns {host_pid}",
            f"link set port{number} master switch up",
        )
        _bring_up(host_pid, "eth0", number)

    def unplug(self, number: int) -> None:
        with contextlib.suppress(subprocess.CalledProcessError):  # The port goes when its host does.
            _configure(self.pid, f"link delete port{number}")

    def isolate(self, number: int) -> None:
        self._filter(f"add element bridge partitions isolated {{ port{number} }}")

    def rejoin(self, number: int) -> None:
        self.isolate(number)  # nft refuses to delete what is not there.
        self._filter(f"delete element bridge partitions isolated {{ port{number} }}")

    def _filter(self, rules: str) -> None:
        capture(["nsenter", f"--target={self.pid}", "--net", "nft", "-f", "-"], input=rules + "\n")
