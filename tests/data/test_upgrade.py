"""A training host that the first release deployed gets confined keys, and keeps its mount and its tunnel."""

import pytest

from benchmarks.converge.lab import open_lab
from tests.deploy.project import Project, states
from tests.deploy.test_upgrade import released  # noqa: F401

pytestmark = [pytest.mark.hosts, pytest.mark.long]
FAR_KEYS = "/home/op/.ssh/authorized_keys"


def test_a_plain_up_confines_the_keys_of_the_first_release(make_bed, released, tmp_path):  # noqa: F811
    with open_lab(1) as lab:
        project, (host,) = Project(tmp_path, None, lab.bed), lab.hosts
        project.file.write_text(lab.cluster_file("lab", lab.hosts).read_text())
        keys = ".flodl/clusters/lab/hosts/h1/ssh"
        login = f"-i {keys}/data -oUserKnownHostsFile={keys}/known_hosts -b - op@h2"
        sftp = f"echo get {FAR_KEYS} /tmp/got | sftp {login}"
        project.cli("up", env=released)
        running = host.run("pgrep -x 'sshfs|train'").stdout
        assert host.run(sftp, check=False).returncode == 0

        assert states(project.json("up")) == {"h1": "joined"}

        assert "not found" in host.run(sftp, check=False).stderr
        assert host.run("pgrep -x 'sshfs|train'").stdout == running
        assert "port-forwarding" in lab.far.run(f"cat {FAR_KEYS}").stdout  # the job's agent knows no relay

        assert project.refused("--force")[0] == {"h1": ["already-joined"]}
        lab.launch()
        assert states(project.json("up", "--force")) == {"h1": "joined"}

        assert "port-forwarding" not in lab.far.run(f"cat {FAR_KEYS}").stdout
        project.cli("up", "--check")
        lab.far.run("systemctl stop launcher")
        host.run("systemctl restart flodl-lab-h1-join")
        lab.launch()
        lab.expect_prepared(lab.hosts, "/flodl/data")
        assert lab.far.run("pgrep -f 'flodl-[r]elay.py'").stdout
