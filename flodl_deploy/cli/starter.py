"""The text of a first cluster file, from what the probe saw of its hosts."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import gb
from flodl_modules.module_utils.base.records import Report

from .probe_view import gpus_of

FIRST_PORT = 9100


def starter_file(model: str, hosts: Sequence[tuple[str | None, Report]], ssh_config: Path | None) -> str:
    """`hosts` pairs each ssh login, or None for this machine, with its report."""
    folder = re.sub(r"[^\w.-]+", "-", model.rstrip("/").rpartition("/")[2]).strip(".-").lower() or "model"
    taken: Counter[str] = Counter()
    nodes = []
    for login, report in hosts:
        assert report["network"]
        address = report["network"]["address"]
        nodes.append(_node(login, report, join_address(address, FIRST_PORT + taken[address]), folder))
        taken[address] += 1
    config = f"ssh_config: {_text(str(ssh_config))}" if ssh_config else "# ssh_config: ssh_config"
    return f"""\
# One language model, split by layers over the nodes below.
#
#   fdl-deploy validate   checks this file     fdl-deploy up     deploys it
#   fdl-deploy probe      checks the hosts     fdl-deploy chat   talks to the model
#   fdl-deploy plan       shows the split      fdl-deploy down   stops it

pipeline:
  # A Hugging Face name, or a folder on this machine.
  model: {_text(model)}
  placement:
    # Each node gets layers in proportion to its memory. With `manual`, give each node `layers`.
    policy: ram_balanced
  # In pipeline order. The first node's host also runs the controller, on port 1337.
  nodes:
{"".join(nodes)}
deploy:
  # Clusters with different names share hosts without touching each other.
  name: default
  # An OpenSSH config file for every connection, bastions included.
  {config}
  # Install with sudo. -K asks for its password.
  # become: true
"""


def _node(login: str | None, report: Report, addr: str, folder: str) -> str:
    cpu, memory, system = report["cpu"], report["memory"], report["system"]
    assert cpu and memory and system
    facts = [f"{cpu['cores']} cores", f"{gb(memory['total'])} of RAM", gpus_of(report) or "no GPU"]
    offered = [gpu for gpu in report["gpus"] if gpu["offered"]]
    nvidia = [int(gpu["arch"][3:]) for gpu in offered if gpu["vendor"] == "nvidia"]
    device = "cuda" if nvidia else "rocm" if any(gpu["vendor"] == "amd" for gpu in offered) else "cpu"
    lines = [
        "# " + " ".join(f"{system['hostname']}: {', '.join(facts)}".split()),
        f"- addr: {_text(addr)}  # where it listens, and what the others dial",
        f"  ssh: {_text(login)}" if login else "  # No `ssh`: it runs on this machine.",
        f"  ckpt_dir: ~/models/{folder}  # its part of the weights",
        f"  device: {device}",
        f"  precision: {'f16' if nvidia and min(nvidia) < 80 else 'bf16'}  # int8 or nvfp4 to fit more",
        f"  # max_ram_gb: {max(1, memory['available'] // 2_000_000_000)}",
    ]
    return "".join(f"    {line}\n" for line in lines)


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
