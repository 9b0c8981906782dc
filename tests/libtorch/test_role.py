"""The role, through ansible-playbook."""

import json
import os

import pytest
import yaml

from tests.deploy.project import REPO, Project, changes

from .archive import small_archive
from .support import visible

pytestmark = pytest.mark.slow
SPOOF = "FLODL_TESTING_GPU_JSON"


def play(project, inventory, *arguments, variables=None, **options):
    book = project.folder / "play.yml"
    steps = {
        "hosts": "all",
        "gather_facts": False,
        "roles": ["flodl.cluster.libtorch"],
        "vars": variables or {},
    }
    book.write_text(yaml.safe_dump([steps]))
    return project.run("ansible-playbook", book, "-i", inventory, *arguments, cwd=REPO, **options)


def test_the_role_works_alone_and_a_fleet_downloads_once(tmp_path, mirror):
    size = small_archive(mirror.folder).stat().st_size
    project, oldest = (
        Project(tmp_path / "project", None),
        os.path.expanduser("~/.pyenv/versions/3.8.18/bin/python"),
    )
    variables = {
        "ansible_connection": "local",
        "ansible_python_interpreter": oldest if os.path.exists(oldest) else "python3",
        "flodl_libtorch_variant": "cpu",
        "flodl_libtorch_mirror": mirror.url,
        "flodl_libtorch_home": f"{tmp_path}/{{{{ inventory_hostname }}}}",
        "flodl_libtorch_direct": "{{ inventory_hostname == 'c' }}",
    }
    checked = play(project, "a,", "--check", "--diff", variables=variables)
    assert changes(checked) == {"a": 1} and "+precompiled/cpu" in checked.stdout
    assert not mirror.requests and not (tmp_path / "a").exists()

    assert changes(play(project, "a,b,c", variables=variables)) == {"a": 1, "b": 1, "c": 1}
    assert mirror.sent == 2 * (size + 200)  # the control node's, and that of c
    assert (
        visible(tmp_path / "a/libtorch") == visible(tmp_path / "b/libtorch") == [".active", "precompiled/cpu"]
    )
    assert ".checksums.json" in visible(tmp_path / "c/libtorch")


@pytest.mark.hosts
def test_hosts_without_internet_get_what_the_file_says(tmp_path, make_bed):
    for variant in ("cpu", "cu126"):
        small_archive(tmp_path / "mirror", variant)
    worker = {
        "local_devices": [0],
        "nccl_socket_ifname": "lo",
        "path": "/home/op/work",
        "ssh": {"user": "op"},
    }
    with make_bed(1) as bed:
        project, host = Project(tmp_path / "project", None, bed), bed["h1"]
        content = {
            "cluster": {
                "controller": {"host": "h1", "path": "/home/op/work", "join": {"open_admission": True}},
                "workers": [
                    {**worker, "host": "h1", "arch": "precompiled/cpu"},
                    {
                        **worker,
                        "host": "bare",
                        "path": "/home/op/bare",
                        "ssh": {"target": "h1", "user": "op"},
                    },
                ],
            },
            "join": {"bin": "/bin/true", "libtorch": "auto"},
            "deploy": {
                "ssh_config": str(bed.ssh_config),
                "libtorch_mirror": str(tmp_path / "mirror"),
                "env": {SPOOF: json.dumps([{"arch": "sm_61"}]), "HF_TOKEN": "not-for-the-journal"},
                "hosts": {"dialer": {"ssh": "root@h1", "user": "op"}},
            },
        }
        project.file.write_text(yaml.safe_dump(content))
        first = play(project, project.file)
        assert changes(first) == {"h1": 1, "bare": 0, "dialer": 1}
        assert "auto chose cu126" in first.stdout
        said = host.run(
            "cat work/libtorch/.active .flodl/libtorch/.active; ls -d bare; find ! -user op", user="op"
        )
        assert said.stdout.split() == ["precompiled/cpu", "precompiled/cu126"]
        assert "not-for-the-journal" not in host.run("journalctl").stdout

        (tmp_path / "mirror").rename(tmp_path / "gone")
        second = play(project, project.file, "-vvv")
        assert changes(second) == {"h1": 0, "bare": 0, "dialer": 0}
        assert second.stdout.count("modules/libtorch.py") == 2
