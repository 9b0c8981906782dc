"""Each log of ours is bounded, whatever is printed."""

import io
import os
import subprocess

from flodl_modules.module_utils.agent import supervisor
from flodl_modules.module_utils.base import commands
from flodl_modules.module_utils.base.files import write_json
from flodl_modules.module_utils.data import sshfs
from flodl_modules.module_utils.source import shell

FLOOD = ["sh", "-c", "head -c 5000000 /dev/zero | tr '\\0' x; echo end"]


def test_a_services_line_without_an_end_stays_within_its_two_files(site_of, capfd):
    layout = site_of().layout
    write_json(
        layout.current / "release.json", {"services": {"join": {"module": "m", "env": {}, "settings": {}}}}
    )

    supervisor._Supervisor(layout, "join")._copy(io.BytesIO(b"x" * 5_000_000 + b"end"))

    sizes = [file.stat().st_size for file in layout.log("join").parent.iterdir()]
    assert len(sizes) == 2 and max(sizes) <= supervisor.LOG_BYTES
    assert layout.log("join").read_text().endswith("end\n")


def test_a_commands_line_without_an_end_is_cut_to_its_end():
    output = commands.run(FLOOD, stall=30).output
    assert output.endswith("xend") and len(output) < 2 * commands.LONGEST_LINE


def test_a_build_that_ends_at_once_leaves_no_large_log(tmp_path, monkeypatch):
    monkeypatch.setattr(shell, "LARGEST_LOG", 2 * shell.READ_BACK)
    _, lines = shell.Shell(30, tmp_path / "log").run("The build", FLOOD, os.environ)
    assert lines[-1].endswith("xend") and (tmp_path / "log").stat().st_size <= shell.LARGEST_LOG


def test_what_a_detached_sshfs_prints_fills_no_disk():
    with sshfs._bounded_file() as log:
        subprocess.run(
            ["sh", "-c", "seq 5000 | while read n; do echo reconnect; done"], stdout=log, stderr=log
        )
        log.seek(0)
        said = log.read()
    assert said.startswith(b"reconnect") and len(said) == sshfs.LOG_BYTES
