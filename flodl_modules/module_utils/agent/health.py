"""One look at the GPUs that a service uses. Run as a module, it records their faults for that service."""

from __future__ import annotations

import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base.account import service_account
from ..base.findings import ERROR, Finding
from ..base.gpu_faults import read_faults, record_faults
from ..base.layout import Layout, read_stored
from ..base.looks import Look, Seen, entries, read, take
from ..base.request import Request
from ..system.gpus.detection import examinable, look_at_gpus
from ..system.gpus.gpu import Gpu
from ..system.health.cards import look_at_cards, usable_by_job
from ..system.health.kernel_log import read_kmsg

PATIENCE = 60.0
SECOND_LOOK_AFTER = 5.0
PROCESSES = Path("/proc")
_SETTINGS = ({"recipe": {"devices": ([int], None)}}, {"addr": str, "device": str})
# Those of detection's errors that mean that a card or its driver has failed, and not that a setting is wrong.
FAILURES = ("gpu-driver-hung", "nvidia-smi-failed", "gpu-unparsable", "gpu-missing", "gpu-index-missing")


def faults_of(gpus: Sequence[Gpu]) -> list[Finding]:
    """What makes any of these cards unfit for a job."""
    cards = examinable(gpus, {})
    if not cards:
        return []
    request = Request(timeout=PATIENCE)
    seen = _take(partial(look_at_cards, request, cards, read_kmsg(Path("/")), faults_only=True), request)
    found = [Finding.from_json(one) for theirs in seen.facts.values() for one in theirs]
    found += [one for one in seen.findings if one.code in FAILURES]
    return [one for one in dict.fromkeys(found) if one.severity == ERROR]


def faults_of_service(settings: Mapping[str, Any]) -> list[Finding]:
    """For a stage's or a training host's settings. This process has the service's masks."""
    if "recipe" in settings:
        request = Request(
            timeout=PATIENCE, training=False, script=True, devices=settings["recipe"]["devices"]
        )
    else:
        nodes = {settings["addr"]: [settings["device"]]}
        request = Request(timeout=PATIENCE, training=False, node_devices=nodes)
    seen = _take(partial(look_at_gpus, request, service_account(None).name), request)
    if failures := [one for one in seen.findings if one.severity == ERROR and one.code in FAILURES]:
        return failures
    return faults_of(usable_by_job([Gpu.from_json(gpu) for gpu in seen.facts.get("gpus", ())], request))


def _take(work: partial[Seen], request: Request) -> Seen:
    cause = f"The GPU driver gave no answer in {request.timeout:g} s."
    hung = Finding("gpu-driver-hung", cause, "Read `dmesg` for driver faults, and reboot.")
    return take(Look(work, hung), request, service_account(None))


def _still_hangs(record: Path) -> bool:
    """An nvidia-smi that sleeps or spins in the driver cannot be killed, and each look would add another."""
    if not any(fault.code == "gpu-driver-hung" for fault in read_faults(record)):
        return False
    processes = (one for one in entries(PROCESSES) if one.name.isdecimal())
    return any(re.search(r"\(nvidia-smi\) [DR]", read(one / "stat")) for one in processes)


def _look(settings_file: Path) -> None:
    record = Layout(settings_file.parents[2]).service_file(settings_file.stem, "health")
    if _still_hangs(record):
        return
    settings = read_stored(settings_file, _SETTINGS, any_format=True)
    if settings is None:
        return
    before, faults = read_faults(record), faults_of_service(settings)
    if not before and any(fault.code in FAILURES and fault.code != "gpu-driver-hung" for fault in faults):
        time.sleep(SECOND_LOOK_AFTER)  # nvidia-smi may fail once, and a handover is not undone by itself
        faults = faults_of_service(settings)
    record_faults(record, faults)
    if faults != before:
        print("\n".join(map(str, faults)) or "Its GPUs are well again.")


if __name__ == "__main__":
    _look(Path(sys.argv[1]))
