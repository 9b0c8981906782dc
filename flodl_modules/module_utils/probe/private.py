"""Whether the host can be on the cluster's private network, and whether it is."""

from __future__ import annotations

from ..account import Account
from ..address import interface_address, resolve
from ..findings import NOTICE, Finding
from ..network.obstacles import obstacles, programs
from ..network.settings import NetworkSettings
from .looks import Seen
from .programs import look_at_programs
from .request import Request


def look_at_private_network(request: Request, login: Account) -> Seen:
    """The fact `up` says whether the job's address exists, so that the other hosts can call it."""
    assert request.network
    wanted = NetworkSettings.from_json(request.network)
    findings = obstacles(wanted)
    findings += look_at_programs(Request(programs=programs(), service=True), login).findings
    if not wanted.hub and not any(map(resolve, wanted.endpoints)):
        cause = f"This host cannot resolve {' or '.join(wanted.endpoints)}, the controller's name."
        findings.append(
            Finding("name-unresolved", cause, "Add it to DNS or /etc/hosts, or use an IP address.")
        )
    installed = NetworkSettings.installed(wanted.cluster)
    up = (
        installed is not None
        and (installed.identity, installed.mtu) == (wanted.identity, wanted.mtu)
        and interface_address(wanted.names.interface) is not None
    )
    if not up:
        cause = "The private network is not up on this host, so its ports and pairs are not checked."
        fix = "A deploy brings it up and checks them before it starts a service."
        findings.append(Finding("network-not-up", cause, fix, NOTICE))
    return Seen({"up": up}, findings)
