"""A model larger than every node's max_ram_gb, deployed over three local nodes and run at full context.

    .venv/bin/python -m benchmarks.memory

Then it gets as many short requests at once as `max_requests` allows by default. Exits 1 unless the packed
weights pass the cap, and the kernel's figure for each stage's peak (VmHWM) stays under it.
It needs 5 GB of disk.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flodl_deploy.config import Pipeline
from tests.deploy.project import Project
from tests.runtime.large import REQUESTS, Large
from tests.runtime.rig import free_ports

SHORT = 8  # tokens in each of the many answers


def peaks(project: Project) -> list[int]:
    statuses = sorted(project.home.glob("clusters/*/hosts/*/run/node-*.status"))
    texts = [Path(f"/proc/{json.loads(file.read_text())['child']}/status").read_text() for file in statuses]
    return [int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) * 1024 for text in texts]


def measure(project: Project, ports: list[int], precision: str, context: int) -> bool:
    large, store = Large.smallest(precision, context), project.folder / "nodes"
    model = large.write(project.folder / precision)
    node = {"ckpt_dir": str(store), "precision": precision, "max_ram_gb": large.cap_gb}
    pipeline = {"placement": {"objective": {"context": context}}}
    nodes = [{"addr": f"127.0.0.1:{port}", **node} for port in ports[1:]]
    project.write(model, nodes, pipeline=pipeline, port=ports[0])
    project.cli("up")
    shutil.rmtree(model)

    def fill(letter: str) -> int:
        answer = project.json(
            "generate", "--raw", "--max-tokens", 4, "--temperature", 1, letter * (context - 4)
        )
        return int(answer["prompt_tokens"]) + len(answer["token_ids"])

    with ThreadPoolExecutor(REQUESTS) as pool:
        filled = set(pool.map(fill, "abcdefgh"[:REQUESTS]))
    key = project.cli("key").stdout.strip()

    def ask(number: int) -> int:
        body = {"model": name, "prompt": str(number), "max_tokens": SHORT, "temperature": 1}
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        url = f"http://127.0.0.1:{ports[0]}/v1/completions"
        with opener.open(
            urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=600
        ) as reply:
            return int(json.load(reply)["usage"]["completion_tokens"])

    name = project.json("status")["model"]["name"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with ThreadPoolExecutor(Pipeline.max_requests) as pool:
        answered = set(pool.map(ask, range(Pipeline.max_requests)))
    found, cap = peaks(project), large.cap_gb * 1e9
    disk = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    print(
        f"{precision}: {large.arch.layers} layers, weights {large.weights / 1e6:.0f} MB, "
        f"on the disks {disk / 1e6:.0f} MB, cap {cap / 1e6:.0f} MB, "
        f"peaks {', '.join(f'{peak / 1e6:.0f}' for peak in found)} MB",
        flush=True,
    )
    return (
        filled == {context}
        and answered == {SHORT}
        and len(found) == 3
        and max(found) < cap < large.weights
        and disk < 1.01 * large.weights
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["f32", "bf16", "mxfp4"])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--cache", type=Path, help="a download cache to share, such as ~/.flodl/cache")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        project, ports = Project(scratch, given.cache), sorted(free_ports(4))
        project.give_up_root()  # so that no system unit is installed
        try:
            held = [measure(project, ports, precision, given.context) for precision in given.precisions]
        finally:
            project.cli("down", expect=None)
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
