"""A pipeline's run with nothing to change, and its supervisors' memory."""

from collections.abc import Sequence

from tests.bed import Host
from tests.deploy.project import Project, node

from . import agents, tools
from .lab import Lab
from .measure import run
from .race import AGENT_MB, take_turns
from .report import Report


def pipeline(lab: Lab, report: Report, hosts: Sequence[Host], rounds: int) -> None:
    """A tiny model, and real environments: the wheels are downloaded, and each host takes 1 GB of RAM."""
    from tests.runtime.tiny import make_tiny_model

    project = Project(lab.folder / "pipeline", None)
    project.env["FLODL_HOME"] = tools.environment(lab)["FLODL_HOME"]
    model = make_tiny_model(lab.folder / "model", num_hidden_layers=2 * len(hosts))
    nodes = [node(host.name, device="cpu") for host in hosts]
    project.write(model, nodes, name="model", ssh_config=str(lab.bed.ssh_config))
    project.cli("fetch")
    ours = tools.playbook(project.file, hosts, "pipeline")
    run(lab, ours, new=hosts)
    wall, ping = take_turns(lab, report, [ours, tools.ping(lab, hosts)], [rounds] * 2)
    report.add_figure(f"pipeline / ping, {len(hosts)} hosts", wall / ping)
    seen = [one for one in agents.processes(hosts[0], "flodl-model-*.service") if one.ours]
    report.add_processes("pipeline", seen)
    report.add_figure("idle agents' MB, controller's and stage's", agents.resident(seen), "<", AGENT_MB)
