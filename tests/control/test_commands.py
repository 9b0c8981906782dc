"""What the commands print and ask, where no deploy is needed to see it."""

import json
import os

import pytest
from typer.testing import CliRunner

from flodl_deploy.cli import agents
from flodl_deploy.cli.commands import status
from flodl_deploy.cli.common import print_table
from flodl_deploy.cli.runner import Outcome
from flodl_deploy.config import load_cluster
from flodl_deploy.main import make_app
from flodl_deploy.probe.needs import Options, request_for
from flodl_modules.module_utils.agent.tunnel import Way
from flodl_modules.module_utils.agent.watch import Watch
from flodl_modules.module_utils.base.findings import Refusal
from tests.farm.wizard import write_farm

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


@pytest.mark.parametrize(("host", "hint"), [("a b", "Write"), ("10.0.0.256", "Each part of an IPv4")])
def test_init_says_what_is_wrong_with_a_host(host, hint):
    with pytest.raises(Refusal, match=rf"'{host}' is not a host. \[bad-request\]\nFix: {hint}"):
        run("init", host)


def test_the_status_of_a_farm_has_its_name(tmp_path, monkeypatch):
    write_farm(tmp_path)
    (tmp_path / "fdl.deploy.yml").write_text("deploy: {hosts: {a: {}}}")
    monkeypatch.setattr(agents, "run_playbook", lambda *_: Outcome())

    assert run("status", "--env", "farm").stdout.startswith("farm: no host reaches a launcher")


def test_a_standby_controller_that_downloads_the_model_is_probed_for_the_hub(tmp_path):
    pipeline = {
        "model": "lab/tiny",
        "serve_weights": True,
        "nodes": [{"addr": "a:9100", "ssh": "a", "ckpt_dir": "w"}],
    }
    deploy = {"weights_from": "hub", "standby_controller": {"host": "b"}}
    (tmp_path / "c.json").write_text(json.dumps({"pipeline": pipeline, "deploy": deploy}))
    cluster = load_cluster(tmp_path / "c.json")

    assert request_for(cluster, cluster.host("b"), Options())["hub"]


def test_a_login_that_prints_a_line_like_the_relays_does_not_end_the_watch():
    reply = b'HTTP/1.1 200 OK\r\n\r\n{"phase": "waiting", "members": []}'.hex()
    relay = ["sh", "-c", f"echo state of this machine; echo state {reply}; exec cat"]
    watch = Watch(Way(("127.0.0.1", 0), watch_command=relay))
    try:
        assert watch.state()["phase"] == "waiting"
    finally:
        watch.reset()
