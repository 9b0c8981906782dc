"""One deploy on hosts with awkward logins.

h1 has tcsh, a banner, and a sudo that prompts as sudo-rs does.
h2 has fish, a bare PATH and Rocky 8's python3.
"""

import json

import pytest

from tests.bed.process import wait_until

from .project import Project, node, states

pytestmark = pytest.mark.hosts
SUDO_RS = """#!/bin/bash
words=("$@")
for at in "${!words[@]}"; do [ "${words[at]}" != -p ] || words[at+1]="[sudo: ${words[at+1]}] Password: "; done
exec /usr/bin/sudo "${words[@]}"
"""
PYTHON_36 = "#!/bin/sh\necho 'SyntaxError: future feature annotations is not defined' >&2\nexit 1\n"


@pytest.fixture(scope="module")
def project(make_bed, cache, tiny, tmp_path_factory):
    with make_bed(2) as bed:
        one, two = bed.hosts
        one.run("usermod -s /usr/bin/tcsh op")
        one.write("/home/op/.tcshrc", "echo -n 'Authorized use only!'\n")
        one.grant_sudo("op", "sesame")
        one.write("/usr/local/bin/sudo", SUDO_RS, 0o755)
        two.run("usermod -s /usr/bin/fish op")
        two.write("/etc/fish/conf.d/site.fish", "echo Welcome\nset -x PATH /opt/bin\n")
        two.run("mkdir /opt/bin; ln -s /usr/bin/sleep /usr/bin/python3 /opt/bin")
        two.write("/usr/bin/python3", PYTHON_36, 0o755)
        project = Project(tmp_path_factory.mktemp("logins"), cache, bed)
        project.write(tiny, [node("h1", user="op"), node("h2", user="op")], hosts={"h1": {"become": True}})
        (project.folder / "host_vars").mkdir()
        (project.folder / "host_vars/h1.yml").write_text("ansible_become_password: sesame\n")
        project.first = project.cli("up", "--json")
        yield project


def test_both_hosts_join_under_the_lock_and_the_model_answers(project):
    assert states(json.loads(project.first.stdout)) == {"h1": "joined", "h2": "joined"}
    assert "not-locked" not in project.first.output
    assert project.cli("generate", "--max-tokens", "2", "hello").stdout


def test_both_kinds_of_unit_ask_for_unlimited_memlock(project):
    ask = "show -P LimitMEMLOCK 'flodl-*-node-9100.service'"

    assert project.bed["h1"].run(f"systemctl {ask}").stdout == "infinity\n"
    assert project.bed["h2"].run(f"systemctl --user {ask}", user="op").stdout == "infinity\n"


def test_a_logout_leaves_shared_memory_alone_and_a_purge_ends_the_linger(project):
    host = project.bed["h1"]
    host.run("touch /dev/shm/job", user="op")

    host.run("loginctl list-sessions --no-legend | awk '{print $1}' | xargs -r loginctl terminate-session")
    wait_until(lambda: host.run("loginctl show-user -P State op").stdout == "lingering\n", "op's logout")

    assert host.run("ls /dev/shm").stdout.split().count("job") == 1
    project.cli("down", "--purge")
    assert [one.run("ls /var/lib/systemd/linger").stdout for one in project.bed.hosts] == ["", ""]
