"""How soon idle agents join a window of floDl's launcher, and what they cost until then.

    sudo .venv/bin/python -m benchmarks.window

Each way to the launcher gets one deploy. Exits 1 when a target is missed.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Sequence

import yaml

from tests.bed import Host
from tests.bed.process import wait_until
from tests.deploy.project import Project

from .converge import agents
from .converge.lab import Lab, open_lab
from .converge.race import AGENT_MB
from .converge.report import Report

WAYS = ("direct", "relay", "forward")
JOIN_SECONDS, IDLE_PERCENT = 3, 0.5
_OWN_KEY = "ssh-keygen -q -t ed25519 -N '' -f /root/key <<< y >/dev/null; cat /root/key.pub"


def cpu_seconds(host: Host, group: str) -> float:
    """Of all that has run in the host's control groups of that name, ssh and ended children included."""
    stats = (one / "cpu.stat" for one in host.power.cgroup.rglob(group))
    return sum(int(re.findall(r"usage_usec (\d+)", stat.read_text())[0]) for stat in stats) / 1e6


def deploy(lab: Lab, project: Project, way: str) -> None:
    content = yaml.safe_load(lab.cluster_file("lab", lab.hosts).read_text())
    if way == "direct":
        del content["join"]["ssh"]
    elif way == "forward":  # with a key of the user's, as floDl's wizard makes one
        content["join"]["ssh"]["identity_file"] = "/root/key"
        for host in lab.hosts:
            lab.far.run("cat >> .ssh/authorized_keys", user="op", input=host.run(_OWN_KEY).stdout)
    project.file.write_text(yaml.safe_dump(content))
    project.cli("up")


def measure(lab: Lab, report: Report, way: str, idle: float) -> None:
    hosts: Sequence[Host] = lab.hosts

    def used() -> list[float]:
        return [
            *(cpu_seconds(host, "flodl-*-join.service") for host in hosts),
            cpu_seconds(lab.far, "*.slice"),
        ]

    before, began = used(), time.monotonic()
    time.sleep(idle)
    *shares, far = (
        100 * (new - old) / (time.monotonic() - began) for old, new in zip(before, used(), strict=True)
    )
    resting = agents.resident([one for one in agents.processes(hosts[0], "flodl-*.service") if one.ours])
    lab.launch(address="0.0.0.0")
    time.sleep(JOIN_SECONDS)  # so that asking takes no CPU from the hosts
    wait_until(lambda: len(lab.seen()["members"]) == len(hosts), "the hosts to join", 120)
    joined = agents.resident([one for one in agents.processes(hosts[0], "flodl-*.service") if one.ours])
    last = max(lab.seen()["admitted_after"])
    report.add_figure(f"{way}: seconds until all {len(hosts)} hosts are admitted", last, "<=", JOIN_SECONDS)
    report.add_figure(f"{way}: the busiest idle agent, % of a core", max(shares), "<", IDLE_PERCENT)
    report.add_figure(f"{way}: the launcher's machine meanwhile, % of a core", far)
    report.add_figure(
        f"{way}: an agent's MB, the more of idle and joined", max(resting, joined), "<", AGENT_MB
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hosts", type=int, default=16, help="(16)")
    parser.add_argument("--idle", type=float, default=60, help="seconds before the window opens (60)")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:2], help="(direct relay)")
    parser.add_argument("--json", action="store_true")
    options, report = parser.parse_args(), Report()
    with open_lab(options.hosts) as lab:
        project = Project(lab.folder / "project", None, lab.bed)
        try:
            for way in options.ways:
                lab.far.run("systemctl stop launcher")
                deploy(lab, project, way)
                measure(lab, report, way, options.idle)
        finally:
            print(json.dumps(report.to_json(), indent=1) if options.json else report, flush=True)
    sys.exit(report.missed)


if __name__ == "__main__":
    main()
