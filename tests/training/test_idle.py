"""What an agent that only waits has in memory. benchmarks/converge measures the megabytes."""

import subprocess
import sys

import pytest

from flodl_modules.module_utils.agent.supervisor import Log
from tests.deploy.project import REPO

OURS = "flodl_modules.module_utils"
COSTLY = {
    "hashlib",
    "ssl",
    "http",
    "logging",
    "zipfile",
    "random",
    "shutil",
    "tempfile",
    f"{OURS}.agent.health",
    f"{OURS}.probe",
    f"{OURS}.install.weights",
    f"{OURS}.system",
    f"{OURS}.source",
}


@pytest.mark.parametrize("module", ["supervisor", "join"])
def test_a_waiting_process_imports_nothing_costly(module):
    program = f"import sys, {OURS}.main, {OURS}.agent.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=REPO, text=True).split()
    assert COSTLY & set(loaded) == set()


def test_the_log_keeps_its_last_lines_in_two_bounded_files(tmp_path, capfd):
    log, lines = Log(tmp_path / "logs/a.log", 100), [f"100% of line {number}\n" for number in range(50)]
    for line in lines:
        log.info("%s", line.rstrip())

    older, newer = ((tmp_path / "logs" / name).read_text() for name in ("a.log.1", "a.log"))
    assert "".join(lines).endswith(older + newer)
    assert 80 < len(older) <= 100 and 0 < len(newer) <= 100
    assert capfd.readouterr().err == "".join(lines)


def test_a_log_that_cannot_be_written_stops_nothing(tmp_path, capfd):
    (tmp_path / "a.log").symlink_to("/dev/full")
    Log(tmp_path / "a.log", 100).info("%s", "line")
    assert capfd.readouterr().err == "line\n"
