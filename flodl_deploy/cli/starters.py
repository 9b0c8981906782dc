"""The first cluster files that `init` writes: one that serves a model, and one that trains a script."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import gb, refuse
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.script.record import script_file

from .probe_view import gpus_of

FIRST_PORT = 9100


def starter_file(model: str, hosts: Sequence[tuple[str | None, Report]], ssh_config: Path | None) -> str:
    """The new file's text. `hosts` pairs each ssh login, or None for this machine, with its report."""
    folder = re.sub(r"[^\w.-]+", "-", model.rstrip("/").rpartition("/")[2]).strip(".-").lower() or "model"
    taken: Counter[str] = Counter()
    nodes = []
    for login, report in hosts:
        assert report["network"]
        address = report["network"]["address"]
        nodes.append(_node(login, report, join_address(address, FIRST_PORT + taken[address]), folder))
        taken[address] += 1
    return f"""\
# One language model, split by layers over the nodes below.
#
#   fdl-deploy validate   checks this file     fdl-deploy up     deploys it
#   fdl-deploy probe      checks the hosts     fdl-deploy chat   talks to the model
#   fdl-deploy plan       shows the split      fdl-deploy down   stops it

pipeline:
  # A Hugging Face name, or a folder on this machine.
  model: {_quoted(model)}
  placement:
    # Each node gets layers in proportion to its memory. With `manual`, give each node `layers`.
    policy: ram_balanced
  # In pipeline order. The first node's host also runs the controller, on port 1337.
  nodes:
{"".join(nodes)}
deploy:
{_deploy_keys(ssh_config)}"""


def locate_script(script: str, beside: Path) -> tuple[str, str]:
    """source.from and source.bin for a script or a module, in a cluster file in the folder `beside`.

    The source is the current folder if that holds the script, else the script's own.
    """
    here = Path.cwd()
    file = Path(os.path.abspath(script_file(here, script)))
    if not file.is_file():
        cause = f"There is no script or module {script!r} in {here}."
        raise refuse(
            "bad-request", cause, "Give --train a path, or a name such as lab.train.", permanent=True
        )
    root = here if file.is_relative_to(here) else file.parent
    relative = os.path.relpath(root, beside)
    name = str(file.relative_to(root)) if os.path.isfile(script) else script
    return relative if relative.startswith(".") else f"./{relative}", name


def training_file(
    source: tuple[str, str], hosts: Sequence[tuple[str | None, Report]], ssh_config: Path | None
) -> str:
    """As `starter_file`. `source` is from `locate_script`."""
    lines = []
    for login, report in hosts:
        assert report["network"]
        lines += [_comment(report), f"{_quoted(report['host'])}:"]
        lines.append(f"  address: {_quoted(report['network']['address'])}  # what the other hosts dial")
        lines += [f"  ssh: {_quoted(login)}"] if login else []
    listed = "".join(f"    {line}\n" for line in lines)
    return f"""\
# One PyTorch script, run as by torchrun: a rank for each GPU of the hosts below, or one on a host's CPU.
#
#   fdl-deploy run -- ARGS   sends the source, runs it and follows it
#   fdl-deploy cancel        ends the run           fdl-deploy pull DIR   brings back what it wrote
#   fdl-deploy status        lists the runs         fdl-deploy down       stops the cluster

join:
  source:
    # A folder on this machine. It is sent without what git ignores. Its requirements.txt is installed.
    from: {_quoted(source[0])}
    # A script's path there, or a module such as lab.train.
    bin: {_quoted(source[1])}
  # The script's arguments, unless `run` is given others.
  args: []

deploy:
  workload: torch
  # The first also runs the controller, on port 1337.
  hosts:
{listed}  # A folder on every host, shared or not. The script finds it in FLODL_CHECKPOINT_PATH.
  # checkpoint_path: ~/checkpoints
  # How often a script that fails is tried. Raise it for a long run that resumes from its checkpoints.
  max_tries: 1
{_deploy_keys(ssh_config)}"""


def _deploy_keys(ssh_config: Path | None) -> str:
    config = f"ssh_config: {_quoted(str(ssh_config))}" if ssh_config else "# ssh_config: ssh_config"
    return f"""\
  # Clusters with different names share hosts without touching each other.
  name: default
  # An OpenSSH config file for every connection, bastions included.
  {config}
  # Install with sudo. -K asks for its password.
  # become: true
"""


def _comment(report: Report) -> str:
    cpu, memory, system = report["cpu"], report["memory"], report["system"]
    assert cpu and memory and system
    facts = [f"{cpu['cores']} cores", f"{gb(memory['total'])} of RAM", gpus_of(report) or "no GPU"]
    return "# " + " ".join(f"{system['hostname']}: {', '.join(facts)}".split())


def _node(login: str | None, report: Report, addr: str, folder: str) -> str:
    memory = report["memory"]
    assert memory
    offered = [gpu for gpu in report["gpus"] if gpu["offered"]]
    nvidia = [int(gpu["arch"][3:]) for gpu in offered if gpu["vendor"] == "nvidia"]
    device = "cuda" if nvidia else "rocm" if any(gpu["vendor"] == "amd" for gpu in offered) else "cpu"
    lines = [
        _comment(report),
        f"- addr: {_quoted(addr)}  # where it listens, and what the others dial",
        f"  ssh: {_quoted(login)}" if login else "  # No `ssh`: it runs on this machine.",
        f"  ckpt_dir: ~/models/{folder}  # its part of the weights",
        f"  device: {device}",
        f"  precision: {'f16' if nvidia and min(nvidia) < 80 else 'bf16'}  # int8 or int4 to fit more",
        f"  # max_ram_gb: {max(1, memory['available'] // 2_000_000_000)}",
    ]
    return "".join(f"    {line}\n" for line in lines)


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
