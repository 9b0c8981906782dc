"""The clone, the ansible.cfg of `init` and the command line give Ansible the same good settings."""

import re

import pytest

from flodl_deploy.cli.settings import FORKS, ansible_cfg, ansible_environment
from tests.deploy.project import REPO, Project


def test_the_clone_has_the_settings_that_init_writes():
    ours = (REPO / "ansible.cfg").read_text().replace("collections_path = collections\n", "")
    assert ours == ansible_cfg("inventory/fdl.cluster.yml")


@pytest.mark.parametrize(
    ("cfg", "env"), [(ansible_cfg(), {}), ("", ansible_environment(2))], ids=["file", "cli"]
)
def test_ansible_reads_forks_pipelining_and_shared_connections(cfg, env, tmp_path):
    (tmp_path / "ansible.cfg").write_text(cfg)

    dump = Project(tmp_path, None).run("ansible-config", "dump", "--type", "all", env=env).stdout

    general, ssh = dump, dump.partition("\nssh:\n")[2].partition("\n\n")[0]
    assert re.search(rf"^DEFAULT_FORKS\(.*\) = {FORKS}$", general, re.M)
    assert re.search(r"^INVENTORY_ENABLED\(.*\) = \['flodl.cluster.fdl',", general, re.M)
    assert re.search(r"^pipelining\(.*\) = True$", ssh, re.M)
    assert re.search(r"^ssh_args\(.*ControlMaster=auto.*ControlPersist=", ssh, re.M)
