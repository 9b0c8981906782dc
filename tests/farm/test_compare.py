"""`join` and `probe` against a recording of the real `fdl`, which lies beside the repository."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.deploy.project import BIN, REPO

COMPARE = REPO.parent / "shared" / "flodl" / "compare"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not COMPARE.is_file(), reason=f"the recording of floDl is not in {COMPARE.parent}")
def test_every_case_gets_flodls_answer(tmp_path):
    program = tmp_path / "fdl-deploy"  # each case gets an empty environment, and must still run this tree
    words = shlex.join(["env", f"PYTHONPATH={REPO}", str(BIN / "fdl-deploy")])
    program.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    program.chmod(0o755)

    done = subprocess.run([sys.executable, COMPARE, program], capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.match(r"([1-9]\d*)/\1 ", done.stdout)
