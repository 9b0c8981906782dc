"""`fdl-deploy validate`: check the cluster file, touching no host."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Annotated

import typer

from flodl_modules.module_utils.base.diffs import counted
from flodl_modules.module_utils.base.findings import ERROR, WARNING, Refusal

from ...config import Cluster, api_key_findings, certificate_findings, token_findings
from ...config.farm import HOSTS_FIX
from ...config.script import secret_findings
from ...refusals import refusals_of
from ..common import EnvOption, FileOption, JsonOption, load, note, print_json


def validate(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
) -> None:
    """Check the cluster file and its token, touching no host."""
    cluster = load(file, env)
    gaps = refusals_of(cluster)
    notices = [notice for notice in cluster.notices if notice.code not in {gap.code for gap in gaps}]
    findings = [*notices, *gaps, *token_findings(cluster), *api_key_findings(cluster)]
    findings += [*certificate_findings(cluster), *secret_findings(cluster)]
    failing = (ERROR, WARNING) if strict else (ERROR,)
    for finding in findings:
        if finding.severity not in failing:
            note(f"{finding.severity}: {finding}")
    if errors := [replace(finding, severity=ERROR) for finding in findings if finding.severity in failing]:
        raise Refusal(errors, permanent=True)
    if json_output:
        print_json(cluster.merged)
        return
    if len(cluster.files) > 1:
        print("Merged, lowest first: " + ", ".join(map(str, cluster.files)))
    print(f"{cluster.path} is valid: {_contents(cluster)}.")
    if cluster.farm and not cluster.hosts:
        print(HOSTS_FIX)


def _contents(cluster: Cluster) -> str:
    hosts = counted(len(cluster.hosts), "host")
    if cluster.pipeline:
        copies = Counter(one.model for one in cluster.pipelines)
        models = " and ".join(model + f" ({count} times)" * (count > 1) for model, count in copies.items())
        return f"{models} over {counted(len(cluster.nodes), 'node')} on {hosts}"
    workload = f"the {cluster.workload} workload" if cluster.workload else "no workload"
    return f"{workload}, " + (hosts if cluster.hosts else "for the hosts of your inventory")
