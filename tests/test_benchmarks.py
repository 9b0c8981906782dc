"""The peers of benchmarks/converge, which CI does not run."""

import ast
import subprocess

from benchmarks.converge.tools import PEERS
from tests.probe.support import BIN, command_env


def test_the_peers_parse_and_the_playbook_uses_stock_modules_alone():
    ast.parse((PEERS / "pyinfra_deploy.py").read_text())
    command = [BIN / "ansible-playbook", "--syntax-check", "-i", "h1,", PEERS / "stock.yml"]
    subprocess.run(command, env=command_env(LANG="C.UTF-8"), stdin=subprocess.DEVNULL, check=True)
    assert "flodl." not in (PEERS / "stock.yml").read_text()
