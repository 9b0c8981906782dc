"""A deploy with nothing to change, against its peers on the same test hosts. See docs/performance.md.

    sudo .venv/bin/python -m benchmarks.converge

Exits 1 when a target is missed, and 2 when a run fails or changes what it should not.
"""

import argparse
import json
import sys
from pathlib import Path

from . import race
from .keep import keep
from .lab import Lab, open_lab
from .pipeline import pipeline
from .report import Report

PEERS = ("ping", "stock", "pyinfra")
ROWS = (*PEERS, "agent")
ON_REQUEST = ("scale", "pipeline")  # 67 hosts at once, and 1 GB of RAM for each stage
STAGES = 2


def count(text: str) -> int:
    if not 0 < int(text) <= 120:
        raise argparse.ArgumentTypeError("give a number from 1 to 120")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=(*ROWS, *ON_REQUEST), default=ROWS, help=f"({' '.join(ROWS)})")
    add("--hosts", type=count, default=16, help="for the first deploy and the peers (16)")
    add("--scale", type=count, nargs=2, default=(6, 60), metavar=("FEW", "MANY"), help="(6 60)")
    add("--rounds", type=count, default=3, help="(3)")
    add("--long-rounds", type=count, default=3, help="for stock and scale, which take a minute each (3)")
    add("--pyinfra", type=Path, default=Path(".venv/pyinfra/bin/pyinfra"), help="its program (%(default)s)")
    add("--json", action="store_true")
    add("--keep", action="store_true", help="only deploy the hosts, and keep them for profiling")
    options = parser.parse_args()
    if options.keep:
        options.rows = ()
    if "scale" in options.rows and options.scale[1] < options.hosts:
        parser.error("MANY of --scale must be at least --hosts")
    if "pipeline" in options.rows and options.hosts < STAGES:
        parser.error(f"the pipeline needs --hosts {STAGES} or more")
    if "pyinfra" in options.rows and not options.pyinfra.is_file():
        parser.error(f"{options.pyinfra} is missing: run `make .venv/pyinfra`, or leave that row out")
    return options


def measure(lab: Lab, report: Report, options: argparse.Namespace) -> None:
    hosts, rows, rounds = lab.hosts[: options.hosts], set(options.rows), options.rounds
    file = race.first_deploy(lab, report, hosts)
    if "agent" in rows:
        race.idle_agent(lab, report, hosts[-1])
        lab.expect_prepared(hosts, "/flodl/data")
    if rows & set(PEERS):
        race.against_peers(
            lab, report, file, hosts, rows, options.pyinfra.absolute(), rounds, options.long_rounds
        )
    if "scale" in rows:
        many = options.scale[1]
        race.scale(lab, report, lab.hosts[many:], lab.hosts[:many], len(hosts), options.long_rounds)
    if "pipeline" in rows:
        pipeline(lab, report, hosts[:STAGES], rounds)


def main() -> None:
    options, report = parse(), Report()
    with open_lab(sum(options.scale) if "scale" in options.rows else options.hosts) as lab:
        if options.keep:
            keep(lab)
        try:
            measure(lab, report, options)
        finally:  # what was measured before a failure is worth its minutes
            print(json.dumps(report.to_json(), indent=1) if options.json else report, flush=True)
    sys.exit(report.missed)


if __name__ == "__main__":
    main()
