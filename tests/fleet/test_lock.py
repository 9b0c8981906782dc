"""The lock on real hosts. `down` is the cheapest run that takes it."""

import subprocess

import pytest
import yaml

from flodl_deploy.fleet.keeper import is_alive
from tests.bed.process import wait_until
from tests.deploy.project import REPO, Project, our_files

pytestmark = pytest.mark.hosts
HOLD = """
- hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  vars: {flodl_takes_lock: true}
  roles: [flodl.cluster.cluster]
  tasks: [{debug: {msg: holding}}, {pause: {seconds: 300}}]
"""


def control_node(bed, folder, user, name="lab"):
    project = Project(folder, None, bed)
    hosts = {host.name: {"ssh": {"user": user}} for host in bed.hosts}
    deploy = {"name": name, "ssh_config": str(bed.ssh_config), "hosts": hosts, "until": "ready"}
    project.file.write_text(yaml.safe_dump({"join": {"bin": "/bin/true"}, "deploy": deploy}))
    return project


def read_until(stream, text):
    lines = []
    while text not in "".join(lines):
        lines.append(stream.readline())
        assert lines[-1], "".join(lines)
    return lines[-1]


def descendants(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
    return [one for child in map(int, children) for one in (child, *descendants(child))]


def test_one_run_at_a_time_whoever_logs_in_and_however_it_ends(make_bed, tmp_path):
    with make_bed(3) as bed:
        ann, bob = control_node(bed, tmp_path / "ann", "root"), control_node(bed, tmp_path / "bob", "op")
        other = control_node(bed, tmp_path / "other", "op", name="other")
        (ann.folder / "hold.yml").write_text(HOLD)
        hold = ("ansible-playbook", "-i", ann.file, ann.folder / "hold.yml", "--limit", "h3")
        with ann.start(*hold, cwd=REPO) as holder:
            try:
                read_until(holder.stdout, "holding")
                assert [our_files(bed[name]) for name in ("h2", "h3")] == [[], []]

                other.cli("down", "--limit", "h3", env={"FLODL_LOCK_WAIT": "0"})
                codes, said = bob.refused("--limit", "h3", env={"FLODL_LOCK_WAIT": "0"})
                assert codes == {"h3": ["locked"]} and f"pid {holder.pid}," in said

                with bob.start("fdl-deploy", "up") as killed:
                    read_until(killed.stderr, "waiting up to 600 s")
                    its = descendants(killed.pid)
                    killed.kill()
                wait_until(lambda: not any(map(is_alive, its)), "the playbook to end with fdl-deploy")

                with bob.start("fdl-deploy", "down", "--limit", "h2") as waiting:
                    assert f"pid {holder.pid}," in read_until(waiting.stderr, "waiting up to")
                    holder.kill()
                    assert waiting.wait(180) == 0
            finally:
                holder.kill()
