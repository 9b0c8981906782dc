"""Throwaway Linux hosts for tests and benchmarks: real systemd and sshd, each in its own namespaces.

    with Bed(2) as bed:
        bed["h1"].run("systemctl is-active ssh")
        bed.run(["ssh", "-F", bed.ssh_config, "op@h2", "hostname"])

A host's disk is an overlay of this machine's /usr, /etc and /var that keeps its writes in RAM. So
every host has this machine's kernel and packages, and a power loss drops no unsynced write. The
hosts and the control side share a bridge with no route out. None of this is a security boundary.
"""

from .bed import Bed
from .host import Host
from .process import BedError
from .requirements import unavailable

__all__ = ["Bed", "BedError", "Host", "unavailable"]
