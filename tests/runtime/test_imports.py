"""What each process loads before it has read its settings."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("stage.node", {"torch", "numpy"}),  # their threads are set through the environment first
        ("stage.formats.pack", {"torch"}),
        ("training.host", {"torch", "fastapi", "cryptography"}),  # it idles on every training host
    ],
)
def test_a_process_starts_without_the_heavy_libraries(module, unwanted):
    script = f"import sys, flodl_runtime.{module}; print(*sys.modules)"
    assert unwanted.isdisjoint(subprocess.check_output([sys.executable, "-c", script], text=True).split())
