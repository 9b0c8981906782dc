"""A far end that drops every other login of a host, as sshd does when a fleet calls at once."""

import pytest

from benchmarks.converge.lab import open_lab
from flodl_modules.module_utils.base import remote
from tests.deploy.project import Project, states

DROPPED = "kex_exchange_identification: read: Connection reset by peer"
HANG_UP = """
import socket
server = socket.create_server(("", 2222))
while True:
    server.accept()[0].close()
"""
RULES = """
table ip crowd {{
    chain in {{
        type nat hook prerouting priority 0
        ip saddr {} tcp dport 22 ct mark set numgen inc mod 2 ct mark 0 counter redirect to :2222
    }}
}}
"""


@pytest.mark.parametrize(
    ("said", "calls"),
    [([None], 1), (["Permission denied"], 1), ([DROPPED, DROPPED, None], 3), ([DROPPED] * 9, 6)],
)
def test_only_a_dropped_login_is_tried_again_and_not_for_ever(said, calls, monkeypatch):
    pauses, outcomes = [], iter(said)
    monkeypatch.setattr(remote.time, "sleep", pauses.append)

    assert remote.retry_dropped_login(lambda: next(outcomes), lambda text: text) == said[calls - 1]
    assert len(pauses) == calls - 1


@pytest.mark.hosts
def test_a_host_mounts_fetches_and_joins_all_the_same(make_bed, tmp_path):
    with open_lab(1) as lab:
        lab.far.write("/srv/hang_up.py", HANG_UP)
        lab.far.run(
            "systemd-run -q python3 /srv/hang_up.py; nft -f -", input=RULES.format(lab.hosts[0].address)
        )
        project = Project(tmp_path, None, lab.bed)
        project.file.write_text(lab.cluster_file("lab", lab.hosts).read_text())

        assert states(project.json("up")) == {"h1": "joined"}

        lab.expect_prepared(lab.hosts, "/flodl/data")
        assert "counter packets 0 " not in lab.far.run("nft list table ip crowd").stdout
