"""What the commands print and ask, where no deploy is needed to see it."""

import os

import pytest
from typer.testing import CliRunner

from flodl_deploy.cli.commands import status
from flodl_deploy.cli.common import print_table
from flodl_deploy.cli.runner import Outcome
from flodl_deploy.main import make_app

STEERS = "\x1b[31mred\x1b]0;title\x07"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": os.environ["PATH"]})
    monkeypatch.chdir(tmp_path)


def run(*words):
    return CliRunner().invoke(make_app(words[:1]), words, catch_exceptions=False)


def test_a_hosts_log_cannot_steer_the_terminal(tmp_path, monkeypatch):
    (tmp_path / "fdl.cluster.yml").write_text("{join: {bin: /train}, deploy: {hosts: {a: {}}}}")
    outcome = Outcome(results={"flodl.cluster.logs": {"a": {"logs": {"join": f"one\ttwo\n{STEERS}"}}}})
    monkeypatch.setattr(status, "run_playbook", lambda *_: outcome)

    assert run("logs", "a").stdout == "== join\none\ttwo\nred ]0;title \n"


def test_nor_can_a_cell_of_a_table(capsys):
    print_table([[STEERS, "a\nb"], ["x", "y"]])
    assert capsys.readouterr().out == "red ]0;title   a b\nx              y\n"
