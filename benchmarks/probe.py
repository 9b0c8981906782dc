"""The probe of 16 hosts, pairs included, against a pipelined `ansible -m ping` of the same hosts.

    sudo .venv/bin/python -m benchmarks.probe

Exits 1 when a median is over the target. Each run starts with no ssh connection open, or with --warm,
with all of them open.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.bed import Bed
from tests.libtorch.archive import real_libtorch
from tests.probe.support import BIN, REPOSITORY, command_env, give_project, pipeline_file, workers_file

TARGET = 3.0


def busy_seconds(bed: Bed) -> float:
    """The CPU time of the bed's cgroup, which holds the control side and all hosts."""
    return int((bed.hosts[0].power.cgroup.parent / "cpu.stat").read_text().split()[1]) / 1e6


def measure(bed: Bed, command: list[str | Path], folder: Path, masters: Path) -> tuple[float, float]:
    env = command_env(
        ANSIBLE_CONFIG=str(REPOSITORY / "ansible.cfg"),
        ANSIBLE_SSH_CONTROL_PATH_DIR=str(masters),
        FLODL_HOME=str(folder / "control"),
    )
    start, cpu = time.perf_counter(), busy_seconds(bed)
    done = bed.run(command, env=env, cwd=folder)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, busy_seconds(bed) - cpu


def commands(bed: Bed, folder: Path) -> dict[str, list[str | Path]]:
    names = [host.name for host in bed.hosts]
    for host in bed.hosts:
        give_project(host)
        host.write("/data/part", "bytes")
    for name in ("pipeline", "training"):
        (folder / name).mkdir()
    pipeline = pipeline_file(folder / "pipeline", bed, names, user="root")
    training = workers_file(
        folder / "training", bed, {name: {"data_path": "/data", "docker": "dev"} for name in names}
    )
    # The peer gets every saving that the probe has: pipelining, 32 forks, no interpreter discovery.
    plain = {"ansible_python_interpreter": "python3", "ansible_ssh_common_args": f"-F {bed.ssh_config}"}
    return {
        "ping": [BIN / "ansible", "all", "-i", ",".join(names), "-m", "ping", "-e", json.dumps(plain)],
        "playbook, pipeline": [BIN / "ansible-playbook", "-i", pipeline, "flodl.cluster.probe"],
        "fdl-deploy, pipeline": [BIN / "fdl-deploy", "probe", "-f", pipeline],
        "pipeline, --skip-plan": [BIN / "fdl-deploy", "probe", "-f", pipeline, "--skip-plan"],
        "fdl-deploy, floDl workers": [BIN / "fdl-deploy", "probe", "-f", training],
        "workers, --skip-plan": [BIN / "fdl-deploy", "probe", "-f", training, "--skip-plan"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Bed(options.hosts, binds={"/opt/torch": real_libtorch()}) as bed,
    ):
        folder = Path(scratch)
        runs = commands(bed, folder)
        measure(bed, runs["ping"], folder, folder / "masters")
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
        for _ in range(options.rounds):
            for name, command in runs.items():
                masters = folder / "masters" if options.warm else Path(tempfile.mkdtemp(dir=folder))
                results[name].append(measure(bed, command, folder, masters))
    medians = {
        name: [statistics.median(part) for part in zip(*rows, strict=True)] for name, rows in results.items()
    }
    print(f"{'':26}{'wall s':>8}{'spread':>14}{'ratio':>7}{'CPU s':>8}{'ratio':>7}")
    for name, (wall, cpu) in medians.items():
        spread = f"{min(results[name])[0]:.1f} to {max(results[name])[0]:.1f}"
        ratios = wall / medians["ping"][0], cpu / medians["ping"][1]
        print(f"{name:26}{wall:8.1f}{spread:>14}{ratios[0]:7.2f}{cpu:8.1f}{ratios[1]:7.2f}")
    sys.exit(max(wall for wall, _ in medians.values()) > TARGET * medians["ping"][0])


if __name__ == "__main__":
    main()
