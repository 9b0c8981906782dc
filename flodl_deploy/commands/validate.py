"""`fdl-deploy validate`: check the cluster file, touching no host."""

from __future__ import annotations

from dataclasses import replace

from flodl_modules.module_utils.findings import ERROR, WARNING, Refusal
from flodl_modules.plugin_utils.config import Cluster, api_key_findings, token_findings, unsupported

from ..common import EnvOption, FileOption, JsonOption, load, note, print_json


def validate(file: FileOption = None, env: EnvOption = None, json_output: JsonOption = False) -> None:
    """Check the cluster file and its token, touching no host."""
    cluster = load(file, env)
    gaps = [replace(finding, severity=WARNING) for finding in unsupported(cluster)]
    findings = [*cluster.notices, *gaps, *token_findings(cluster), *api_key_findings(cluster)]
    for finding in findings:
        if finding.severity != ERROR:
            note(f"{finding.severity}: {finding}")
    if errors := [finding for finding in findings if finding.severity == ERROR]:
        raise Refusal(errors, permanent=True)
    if json_output:
        print_json(cluster.merged)
        return
    print(f"{cluster.path} is valid: {_contents(cluster)}.")
    if len(cluster.files) > 1:
        print("Merged, lowest first: " + ", ".join(map(str, cluster.files)))
    if gaps:
        print(f"This release cannot deploy it: see {_count(len(gaps), 'not-supported warning')}.")


def _contents(cluster: Cluster) -> str:
    hosts = _count(len(cluster.hosts), "host")
    if cluster.pipeline:
        return f"{cluster.pipeline.model} over {_count(len(cluster.pipeline.nodes), 'node')} on {hosts}"
    workload = f"the {cluster.workload} workload" if cluster.workload else "no workload"
    return f"{workload}, " + (hosts if cluster.hosts else "for the hosts of your inventory")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
