"""Kills the download and the unpacking of a real libtorch at random points.

    .venv/bin/python -m benchmarks.libtorch_faults

After each kill the active variant must be absent or whole, file by file, and the next run must converge.
"""

import argparse
import collections
import tempfile
from pathlib import Path

from tests.libtorch.archive import real_archive, small_archive
from tests.libtorch.faults import kill_rounds
from tests.libtorch.mirror import Mirror


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stand-in", action="store_true", help="a 40 MB archive in place of the real one")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Mirror(Path(scratch, "mirror")) as mirror:
        if given.stand_in:
            headers = {f"libtorch/include/{number}.h": "" for number in range(500)}
            small_archive(mirror.folder, padding=40_000_000, files=headers)
        else:
            real_archive(mirror.folder)
        hits = kill_rounds(Path(scratch, "home"), mirror, given.rounds, given.seed)
    where = ", ".join(f"{count} {phase}" for phase, count in collections.Counter(hits).items())
    print(f"{len(hits)} kills ({where}): no broken active variant, and every next run converged")


if __name__ == "__main__":
    main()
