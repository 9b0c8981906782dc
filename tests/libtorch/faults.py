"""Kills an installer at random points, and judges what it leaves against the archive itself."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import zipfile
import zlib
from pathlib import Path

from .archive import archive_path

REPO = Path(__file__).resolve().parents[2]
INSTALL = """
import sys, pathlib
from flodl_modules.module_utils.libtorch.ensure import ensure_libtorch
from flodl_modules.module_utils.libtorch.origin import Origin
say = lambda text: print(text, flush=True)
ensure_libtorch(pathlib.Path(sys.argv[1]), "cpu", [], origin=Origin(sys.argv[2]), say=say, check=False)
"""


def start_install(root, url):
    command = [sys.executable, "-c", INSTALL, root, url]
    return subprocess.Popen(command, cwd=REPO, stdout=subprocess.PIPE, text=True, start_new_session=True)


def wait_for(installer, phase):
    assert any(line.startswith(phase) for line in installer.stdout), f"it ended before {phase}"
    return time.monotonic()


def active_version(root, archive):
    """None where nothing is active. Otherwise every file must be the archive's."""
    pointer = root / "libtorch/.active"
    if not pointer.exists():
        return None
    folder = pointer.parent / pointer.read_text().strip()
    with zipfile.ZipFile(archive) as zipped:
        for entry in zipped.infolist():
            name = entry.filename.removeprefix("libtorch/")
            assert name == "build-version" or zlib.crc32((folder / name).read_bytes()) == entry.CRC, name
    return (folder / "build-version").read_text().strip()


def kill_rounds(root, mirror, rounds, seed=0):
    """Half of the rounds start from nothing, half replace an active variant. Returns what each one hit."""
    archive, dice, store = archive_path(mirror.folder), random.Random(seed), root / "libtorch"
    with start_install(root, mirror.url) as installer:
        began, unpacking = wait_for(installer, "downloading"), wait_for(installer, "unpacking")
        assert installer.wait() == 0
    spans, hits = {"downloading": unpacking - began, "unpacking": time.monotonic() - unpacking}, []
    for number in range(rounds):
        phase, old = list(spans)[number % 2], "2.9.0+cpu" if number // 2 % 2 else None
        if old:
            (store / "precompiled/cpu/build-version").write_text(old)
        else:
            shutil.rmtree(store)
        with start_install(root, mirror.url) as installer:
            wait_for(installer, phase)
            time.sleep(dice.uniform(0, spans[phase]))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(installer.pid, signal.SIGKILL)
        assert active_version(root, archive) in (old, "2.10.0+cpu")
        staged = (store / "precompiled/.staging").exists()
        hits.append("finished" if installer.returncode == 0 else "unpacking" if staged else phase)
        with start_install(root, mirror.url) as installer:
            installer.communicate()
        assert installer.returncode == 0 and active_version(root, archive) == "2.10.0+cpu"
        assert not [*store.glob(".download-*"), *store.glob("precompiled/.*")]
    return hits
