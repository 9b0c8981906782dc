"""The probe's check `health`. It follows the check `gpus`, while the other checks still run."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from ..base.account import Account, service_account
from ..base.findings import ERROR, WARNING, Finding
from ..base.looks import Look, Seen, side_by_side, take
from ..base.request import Request
from ..system.gpus.detection import examinable
from ..system.gpus.gpu import Gpu


def gpus_and_health(detection: Look, request: Request, account: Account) -> dict[str, Seen]:
    """Both checks by name, or only `gpus` where there is no card to examine."""
    detected = take(detection, request, account)
    listed = detected.facts.get("gpus", [])
    gpus = [Gpu.from_json(gpu) for gpu in listed]
    cards = examinable(gpus, request.env)
    if not cards:
        return {"gpus": detected}
    # Late, so that a host without a card does not pay for them.
    from ..system.health.cards import look_at_cards, usable_by_job, weigh_cards
    from ..system.health.interconnect import look_at_interconnect
    from ..system.health.kernel_log import read_kmsg

    usable = usable_by_job(cards, request)
    cause = f"The GPU driver hangs: it told nothing of the cards' health in {request.timeout:g} s."
    hung = Finding("gpu-driver-hung", cause, detection.overdue.fix, ERROR if usable else WARNING)
    log = read_kmsg(Path(request.root))  # as the login, which may be root
    jobs = [partial(take, Look(partial(look_at_cards, request, cards, log), hung), request, account)]
    if usable:
        cause = f"sysfs gave no answer in {request.timeout:g} s, so InfiniBand and PCIe are not checked."
        slow = Finding("health-unchecked", cause, "Read `dmesg` there.", WARNING)
        look = Look(partial(look_at_interconnect, request, usable, account), slow)
        jobs.append(partial(take, look, request, service_account(None)))
    of_cards, *of_links = side_by_side(jobs)
    findings = weigh_cards(cards, of_cards, request) + [one for seen in of_links for one in seen.findings]
    for record, gpu in zip(listed, gpus):
        record["offered"] = gpu.offered
    return {"gpus": detected, "health": Seen(findings=list(dict.fromkeys(findings)))}
