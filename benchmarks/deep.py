"""The deep probe on three test hosts: healthy ones many times, then a throttled host and a slowed link.

    sudo .venv/bin/python -m benchmarks.deep

Exits 1 if a healthy run names anything, or a fault is missed or laid on another host. Each run starts its
workers anew, in this Python's torch. Orders reach them without Ansible, which takes no part in measuring.
"""

import argparse
import contextlib
import sys
import time

from tests.bed import Bed
from tests.probe.deep_rig import BINDS, Workers, slowed, throttled


def run(bed: Bed, title: str, fault: contextlib.AbstractContextManager[None]) -> dict[str, set[str]]:
    """The codes of each host that has a finding."""
    began = time.perf_counter()
    with Workers(bed) as workers:
        probe = workers.probe()
        with fault:
            probe.check_devices()
            probe.check_links()
    causes = dict.fromkeys(one.cause for found in probe.findings.values() for one in found)
    print(
        f"{title:16}{time.perf_counter() - began:5.1f} s  {' '.join(causes) or 'nothing named'}", flush=True
    )
    return {host: {one.code for one in found} for host, found in probe.findings.items() if found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    with Bed(3, binds=BINDS) as bed:
        alarms = sum(
            bool(run(bed, f"healthy {number + 1}", contextlib.nullcontext())) for number in range(runs)
        )
        host = run(bed, "h2 throttled", throttled(bed["h2"])) == {"h2": {"slow-host"}}
        link = run(bed, "h1-h3 slowed", slowed(bed["h1"], bed["h3"])) == {
            "h1": {"slow-link"},
            "h3": {"slow-link"},
        }
    print(f"{alarms} of {runs} healthy runs named something. Host named: {host}. Link named: {link}.")
    sys.exit(bool(alarms) or not (host and link))


if __name__ == "__main__":
    main()
