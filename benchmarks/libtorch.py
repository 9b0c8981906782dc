"""Installing a real libtorch from a loopback mirror, against `curl` and `unzip` of the same file.

    .venv/bin/python -m benchmarks.libtorch

Exits 1 when the median ratio is over the target, or when memory grows with the file. Our time includes
Python's start, the SHA-256, loading the library and a flush to disk; the peer does none of those.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from urllib.parse import quote

from tests.libtorch.archive import archive_path, real_archive, small_archive
from tests.libtorch.faults import INSTALL, REPO
from tests.libtorch.mirror import Mirror

TARGET = 1.2
MEMORY_GROWTH = 1.1  # allowed for a file 16 times as large
PEAK = "\nprint(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"


def cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def timed(command: list[str], folder: Path) -> tuple[float, str]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
    start = time.perf_counter()
    done = subprocess.run(command, cwd=REPO, stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def install(url: str, folder: Path) -> tuple[float, float]:
    """Seconds, and the installer's peak memory in MB."""
    seconds, said = timed([sys.executable, "-c", INSTALL + PEAK, str(folder), url], folder)
    return seconds, int(said.split()[-1]) * 1024 / 1e6


def curl_and_unzip(url: str, folder: Path) -> float:
    script = 'cd "$1" && curl -fsS --noproxy "*" -o libtorch.zip "$0" && unzip -q libtorch.zip'
    return timed(["sh", "-c", script, url, str(folder)], folder)[0]


def peak_for(megabytes: int, mirror: Mirror, folder: Path) -> float:
    block = random.Random(0).randbytes(10**6)
    with (
        zipfile.ZipFile(small_archive(mirror.folder), "a") as zipped,
        zipped.open("libtorch/lib/large", "w", force_zip64=True) as entry,
    ):
        for _ in range(megabytes):
            entry.write(block)
    return install(mirror.url, folder)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--archive", type=Path, help="a cpu zip to use in place of the installed torch's files"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Mirror(Path(scratch, "mirror")) as mirror:
        archive, work = archive_path(mirror.folder), Path(scratch, "work")
        if given.archive:
            shutil.copy(given.archive, archive)
        else:
            real_archive(mirror.folder, zipfile.ZIP_DEFLATED)
        print(f"{archive.name}: {archive.stat().st_size / 1e6:.0f} MB")
        ratios = []
        for _ in range(given.rounds):
            before = cpu_seconds()
            peer = curl_and_unzip(f"{mirror.url}/cpu/{quote(archive.name)}", work)
            between = cpu_seconds()
            ours, peak = install(mirror.url, work)
            ratios.append(ours / peer)
            print(f"curl + unzip {peer:.2f} s, install {ours:.2f} s in {peak:.0f} MB: {ours / peer:.2f}")
            print(f"  CPU: {between - before:.2f} s and {cpu_seconds() - between:.2f} s")
        small, large = (peak_for(megabytes, mirror, work) for megabytes in (64, 1024))
    ratio = statistics.median(ratios)
    print(f"median ratio {ratio:.2f} (target {TARGET})")
    print(f"peak memory {small:.0f} MB for a 64 MB file, {large:.0f} MB for a 1024 MB one")
    sys.exit(ratio > TARGET or large > MEMORY_GROWTH * small)


if __name__ == "__main__":
    main()
