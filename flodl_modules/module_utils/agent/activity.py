"""Whether a job runs on this machine: one of any cluster of ours, or any program on a GPU."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterator

from ..base.findings import refuse
from ..base.isolate import Overdue, isolated
from ..base.layout import Layout, read_stored
from ..base.looks import entries, listed, read
from ..base.processes import all_processes, running_agents
from ..install.release import CONTROLLER, JOIN
from ..system.gpus.nvidia import list_holders

SMI_WAIT = 20.0


def _agents(own: Layout) -> Iterator[tuple[Layout, str]]:
    """Each live agent's folder and service. /proc adds those of other clusters and users."""
    yield from ((own, service) for service in own.running())
    yield from running_agents()


def _is_training(layout: Layout) -> bool:
    """An agent whose progress we may not read counts as training."""
    try:
        news = layout.progress(JOIN)
    except OSError:
        return True
    return news.get("phase") in ("dialing", "training")


def running_job(own: Layout) -> str | None:
    """In words. A pipeline's stage counts even while idle, as it holds its memory and may get a request."""
    for layout, service in _agents(own):
        whose = "" if layout == own else f" (from {layout.root})"
        if service == JOIN and _is_training(layout):
            return f"a training job{whose}"
        if service not in (JOIN, CONTROLLER):
            return f"a pipeline's stage{whose}"
    return None


def runs_controller(own: Layout) -> bool:
    return any(service == CONTROLLER for _, service in _agents(own))


def controlled_job(own: Layout) -> str | None:
    """In words, a training job of any cluster whose controller is here. One that we may not read counts."""
    for layout in (layout for layout, service in _agents(own) if service == CONTROLLER):
        with contextlib.suppress(OSError):
            file = layout.state / "run.json"
            stored = read_stored(file, {"run": {"phase": str}}, any_format=True)
            if not file.exists() or (stored and stored["run"]["phase"] != "training"):
                continue
        return "the controller of a training job"
    return None


def gpu_program() -> str | None:
    """In words, the processes that compute on a GPU. A driver that does not answer is refused."""
    pids = [entry.name for entry in entries(Path("/sys/class/kfd/kfd/proc"))]
    try:
        holders = isolated(lambda: list_holders(Path("/")), timeout=SMI_WAIT)
    except Overdue:
        cause = f"nvidia-smi gave no answer in {SMI_WAIT:g} s, so a job may run on its GPUs."
        raise refuse("gpu-driver-hung", cause, "Read `dmesg` for driver faults, and reboot.") from None
    pids += _cuda_users() if holders is None else [str(pid or "hidden") for pid, _, _ in holders]
    return f"a program on a GPU (pid {listed(dict.fromkeys(pids))})" if pids else None


def _cuda_users() -> list[str]:
    """For when nvidia-smi fails, as it does after an upgrade of the driver while older programs run on."""
    return [process.name for process in all_processes() if "/dev/nvidia-uvm" in read(process / "maps")]
