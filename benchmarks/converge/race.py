"""The rows of the benchmark. Each adds its figures and its targets to a Report."""

import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

from tests.bed import Host
from tests.bed.process import wait_until

from . import agents, tools
from .lab import Lab
from .measure import Cost, control_memory, run
from .report import Report
from .tools import Tool

AGENT_MB = 30


def take_turns(lab: Lab, report: Report, entrants: Sequence[Tool], rounds: Sequence[int]) -> list[float]:
    """Each one's median wall time over its rounds with nothing to change. The first to go rotates."""
    costs: list[list[Cost]] = [[] for _ in entrants]
    for number in range(max(rounds)):
        for index in ((number + turn) % len(entrants) for turn in range(len(entrants))):
            if number < rounds[index]:
                costs[index].append(run(lab, entrants[index]))
    for tool, own in zip(entrants, costs, strict=True):
        report.add_runs(tool.name, len(tool.hosts), own)
    return [statistics.median(cost.wall for cost in own) for own in costs]


def first_deploy(lab: Lab, report: Report, hosts: Sequence[Host]) -> Path:
    """Into an empty cache. Counted by bytes, since asking for a file's size takes a request of its own."""
    file = lab.cluster_file("lab", hosts)
    report.add_runs("first deploy", len(hosts), [run(lab, tools.playbook(file, hosts), new=hosts)])
    lab.expect_prepared(hosts, "/flodl/data")
    for path, sent in lab.bytes_served().items():
        times = round(sent / (lab.archive.parents[1] / path.lstrip("/")).stat().st_size, 3)
        report.add_figure(f"downloads of {Path(path).name}", times, "=", 1)
    return file


def against_peers(
    lab: Lab,
    report: Report,
    file: Path,
    hosts: Sequence[Host],
    rows: Collection[str],
    pyinfra: Path,
    rounds: int,
    long_rounds: int,
) -> None:
    ours = [tools.playbook(file, hosts), tools.up(file, hosts)]
    known = {
        "ping": tools.ping(lab, hosts),
        "stock": tools.stock(lab, hosts),
        "pyinfra": tools.pyinfra(lab, hosts, pyinfra),
    }
    peers = {name: tool for name, tool in known.items() if name in rows}
    for name in (name for name in peers if name != "ping"):
        run(lab, peers[name], new=hosts)
        lab.expect_prepared(hosts, f"/opt/{name}/data", f"{name}-")
    each = [rounds] * len(ours) + [long_rounds if name == "stock" else rounds for name in peers]
    walls = take_turns(lab, report, [*ours, *peers.values()], each)
    theirs = dict(zip(peers, walls[len(ours) :], strict=True))
    for tool, wall in zip(ours, walls, strict=False):
        if "ping" in theirs:
            report.add_figure(f"{tool.name} / ping", wall / theirs["ping"], "<=", 1.5)
        if "stock" in theirs:
            report.add_figure(f"stock modules / {tool.name}", theirs["stock"] / wall, ">=", 4)
        if "pyinfra" in theirs:
            report.add_figure(f"{tool.name} / pyinfra (the goal is 1)", wall / theirs["pyinfra"])


def scale(lab: Lab, report: Report, few: Sequence[Host], many: Sequence[Host], had: int, rounds: int) -> None:
    """The first cluster grows from `had` hosts to `many`. `few` are another, so that both can take turns."""
    small, large = lab.cluster_file("few", few), lab.cluster_file("lab", many)
    run(lab, tools.playbook(small, few), new=few)
    if many[had:]:
        report.add_runs("growing", len(many), [run(lab, tools.playbook(large, many), new=many[had:])])
    lab.expect_prepared([*few, *many], "/flodl/data")
    for tool in (tools.playbook, tools.up):
        _per_host(lab, report, tool(small, few), tool(large, many), rounds)


def _per_host(lab: Lab, report: Report, small: Tool, large: Tool, rounds: int) -> None:
    costs: list[list[Cost]] = [[], []]
    memory: list[list[float]] = [[], []]
    for index in [0, 1] * rounds + [0]:
        with control_memory(lab) as samples:
            costs[index].append(run(lab, (small, large)[index]))
        memory[index].append(max(samples))
    few, many = len(small.hosts), len(large.hosts)
    for hosts, own in zip((few, many), costs, strict=True):
        report.add_runs(small.name, hosts, own)
    walls = [statistics.median(cost.wall for cost in own) for own in costs]
    peaks = [statistics.median(own) for own in memory]
    for what, (least, most) in {"seconds": walls, "control node's MB": peaks}.items():
        report.add_figure(f"{small.name}: {what} per host, at {few}", least / few)
        report.add_figure(f"{small.name}: {what} per host, at {many}", most / many, "<=", least / few)


def idle_agent(lab: Lab, report: Report, host: Host) -> None:
    """While its program waits for a run, and then with no launcher."""

    def look() -> list[agents.Process]:
        return agents.processes(host, "flodl-*.service")

    def rests() -> bool:
        resting[:] = look()
        return not {"tether", "train"} & {one.role for one in resting}

    joined = look()
    resting: list[agents.Process] = []
    lab.far.run("systemctl stop launcher")
    host.run("until grep -q resting ~/.flodl/clusters/*/hosts/*/run/join.progress; do sleep .2; done")
    wait_until(rests, "the agent to rest")
    lab.launch()
    for state, seen in {"joined": joined, "between two runs": resting}.items():
        ours = [one for one in seen if one.ours]
        if not {"supervisor", "join", "mount's keeper"} <= {one.role for one in ours}:
            raise RuntimeError(f"The agent is not whole: {[one.role for one in seen]}")
        report.add_processes(state, seen)
        report.add_figure(f"idle agent's MB, {state}", agents.resident(ours), "<", AGENT_MB)
        report.add_figure("  as a sum of RSS", sum(one.rss for one in ours))
        report.add_figure("  with what is not ours", agents.resident(seen))
