"""Kills a fetch and build at random points: never a broken binary, and the next run converges.

    .venv/bin/python -m benchmarks.build_faults

Exits 1 at the first round that breaks either promise. A round whose kill came too late does not count.
"""

import argparse
import collections
import itertools
import random
import tempfile

from flodl_modules.module_utils.source import stop_build
from tests.source.faults import kill_round
from tests.source.support import Shop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    hits: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        shop = Shop(folder)
        try:
            for number in itertools.count():
                victim, in_time = kill_round(shop, rng, number, git=number % 4 < 2)
                hits[victim] += in_time
                if hits.total() >= options.kills:
                    break
        finally:
            stop_build(shop.folder)
    kinds = ", ".join(f"{victim} {count}" for victim, count in hits.items())
    print(f"{hits.total()} builds killed in {number + 1} rounds ({kinds}): none broken, all converged")


if __name__ == "__main__":
    main()
