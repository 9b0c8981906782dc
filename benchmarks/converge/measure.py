"""One run of a tool, with no ssh connection open before it: its wall time, CPU time and memory."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.probe import busy_seconds
from tests.bed import Host
from tests.bed.process import wait_until

from .lab import Lab
from .tools import Tool, environment

RUN_LIMIT = 1800
SAMPLE_PAUSE = 0.25


class Cost(NamedTuple):
    wall: float
    cpu: float  # of the control side and all hosts


def run(lab: Lab, tool: Tool, *, new: Sequence[Host] = ()) -> Cost:
    """Exits unless the tool finished every host, and changed each that is `new`, or else none."""
    start, cpu = time.perf_counter(), busy_seconds(lab.bed)
    done = lab.bed.run(tool.argv, env=environment(lab), cwd=lab.folder, timeout=RUN_LIMIT)
    cost = Cost(time.perf_counter() - start, busy_seconds(lab.bed) - cpu)
    _hang_up(lab)
    changes = {} if done.returncode else tool.changes(done.stdout)
    as_expected = all(changes.get(host.name) for host in new) if new else not any(changes.values())
    if not as_expected or any(host.name not in changes for host in tool.hosts):
        print(done.stdout[-6000:], done.stderr[-6000:], file=sys.stderr)
        print(f"{tool.name} exited {done.returncode}, with these changes: {changes}", file=sys.stderr)
        sys.exit(2)
    said = f"{tool.name}, {len(tool.hosts)} hosts{', first run' * bool(new)}"
    print(f"{said}: {cost.wall:.1f} s, {cost.cpu:.1f} s of CPU", file=sys.stderr)
    return cost


def _control_group(lab: Lab) -> Path:
    return lab.far.power.cgroup.with_name("control")


def _hang_up(lab: Lab) -> None:
    """End the ssh masters, so that no run finds another's connections open or counts their memory."""
    group = _control_group(lab)
    (group / "cgroup.kill").write_text("1")
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the ssh masters to end")
    for socket in (lab.bed.ssh_config.parent / "masters").iterdir():
        socket.unlink()


def megabytes(pid: str, field: str) -> float:
    """A field of smaps_rollup, such as Pss. Nothing for a process that has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{field}: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M):
            return int(found[1]) * 1024 / 1e6
    return 0.0


@contextlib.contextmanager
def control_memory(lab: Lab) -> Iterator[list[float]]:
    """Samples of the PSS of all the control side's processes, in MB. They slow a large run down the most."""
    samples: list[float] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(SAMPLE_PAUSE):
            pids = (_control_group(lab) / "cgroup.procs").read_text().split()
            samples.append(sum(megabytes(pid, "Pss") for pid in pids))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        ended.set()
        sampler.join()
