"""`discover.ssh_hosts` from the file to the plan, on test hosts. Nothing is installed."""

import json

import pytest

from flodl_deploy.cli.commands.plan import _print_plan
from tests.deploy.project import Project, node, states
from tests.runtime.tiny import make_tiny_model

from . import support


@pytest.mark.hosts
def test_discovered_hosts_follow_the_listed_ones_and_those_that_fail_are_skipped(make_bed, tmp_path):
    model = make_tiny_model(tmp_path / "tiny")
    with make_bed(4) as bed:
        for name, port in (("h3", 9200), ("h4", 22)):
            rule = f"tcp dport {port} tcp flags syn reject with tcp reset"
            bed[name].run(f"nft 'table ip f {{ chain i {{ type filter hook input priority 0; {rule}; }}; }}'")
        project = Project(tmp_path / "project", None, bed)
        found = {
            "ssh_hosts": ["h3", "h2", "h1", "h4"],
            "ckpt_dir": "~/found",
            "port": 9200,
            "precision": "f16",
        }
        project.write(model, [node("h1", port=9200)], pipeline={"discover": found})

        done = project.cli("up", "--check", "--json", expect=1)

    verdict = json.loads(done.stdout)
    assert done.stderr.count("warning: h") == 2 and "ok: [" not in done.stderr
    rows = {row["host"]: row for row in verdict["hosts"]}
    assert states(verdict) == {"h1": "differs", "h3": "skipped", "h2": "differs", "h4": "skipped"}
    assert any("weight files to node-9200" in note for note in rows["h2"]["notes"])
    causes = [finding["cause"].partition(":")[0] for finding in verdict["warnings"]]
    assert causes == [
        "h3 of discover.ssh_hosts is skipped (pair-blocked)",
        "h4 of discover.ssh_hosts is skipped (unreachable)",
    ]


@pytest.mark.parametrize(("encoding", "full", "empty"), [("UTF-8", "█", "·"), ("ANSI_X3.4-1968", "#", ".")])
def test_plan_draws_layers_and_memory_as_bars(capsys, monkeypatch, encoding, full, empty):
    monkeypatch.setattr("locale.getencoding", lambda: encoding)
    monkeypatch.setenv("TERM", "xterm")
    nodes = [
        support.node("a", layers=(0, 3), max_ram_gb=1.7),
        support.node("b", "cuda+cpu", layers=(3, 12)),
        "c",
    ]
    hosts = {"a": 8, "b": support.host(gpus=[support.gpu(gb=1.5)]), "c": 8}
    model = {"name": "lab/model", "commit": None, "layers": 12}

    _print_plan({**support.seat(nodes, hosts).to_json(), "model": model, "draft_model": None, "steps": {}})

    first, second, third, _, unused = capsys.readouterr().out.splitlines()[4:]
    assert f"0:3     {full * 5}{empty * 15}" in first and f"{full * 10}{empty * 10}  1.70 GB" in first
    assert f"3:12    {empty * 5}{full * 15}" in second and "of 9 layers on the GPU" in second
    assert "VRAM" in third and unused.startswith("c:9100 is unused: ")
