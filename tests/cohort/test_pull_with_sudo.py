"""`logs` and `pull` after `down`, where the login reaches the services' user only through sudo."""

import sys

import pytest
import yaml

from tests.deploy.project import Project

pytestmark = [pytest.mark.hosts, pytest.mark.long]
SCRIPT = 'umask 077; id -un >result.txt; echo "I am $(id -un)"\n'
ONLY_AS_ROOT = "op ALL=NOPASSWD: ALL\n"  # all that a deploy needs


def test_the_results_of_another_user_are_read_through_sudo(make_bed, tmp_path, torch_cache):
    binds = {"/mnt/venv": sys.prefix}
    binds |= {} if sys.base_prefix.startswith("/usr") else {sys.base_prefix: sys.base_prefix}
    with make_bed(2, binds=binds) as bed:
        project = Project(tmp_path, torch_cache)
        (tmp_path / "src").mkdir()
        (tmp_path / "src/train.sh").write_text(SCRIPT)
        hosts = {"h1": {"ssh": "op@h1", "user": "svc"}, "h2": {"ssh": "op@h2"}}
        deploy = {"workload": "torch", "hosts": hosts, "become": True}
        deploy |= {"ssh_config": str(bed.ssh_config), "python": "/mnt/venv", "launcher": "sh"}
        join = {"source": {"from": "./src", "bin": "train.sh"}, "libtorch": "cpu"}
        project.file.write_text(yaml.safe_dump({"deploy": deploy, "join": join}))
        project.cli("fetch")
        project.bed = bed
        for host in bed.hosts:
            host.write("/etc/sudoers.d/op", ONLY_AS_ROOT, 0o440)
        bed["h1"].run("useradd --create-home svc && chmod 700 ~svc ~op")
        assert bed["h1"].run("runuser -u op -- sudo -n -u svc true", check=False).returncode

        project.cli("up")
        log = project.cli("logs", "--follow").stdout
        project.cli("down")

        assert "I am svc" in log and project.cli("logs").stdout == log
        project.cli("pull", "out")
        pulled = {file.parts[-3]: file.read_text() for file in tmp_path.glob("out/*/run/result.txt")}
        assert pulled == {"h1": "svc\n", "h2": "op\n"}
        assert bed["h1"].run("find ~svc/.flodl ! -user svc").stdout == ""

        bed["h1"].grant_sudo("op", "sesame")
        assert "a sudo that asks for no password" in project.cli("pull", "again", expect=1).stderr
