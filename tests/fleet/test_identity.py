"""Commands reach the machine and the cluster that the file means, or say that they have not."""

import json
import shutil

import pytest
import yaml

from tests.bed.process import wait_until
from tests.deploy.project import REPO, our_files, processes, states

from .support import control_node, job, prepare, start_job, write

pytestmark = pytest.mark.hosts


@pytest.fixture
def bed(make_bed):
    with make_bed(3) as bed:
        prepare(bed)
        yield bed


def point(project, machine, *lines):
    """Have `box` mean this machine, through a file that the project's ssh config includes."""
    route = project.folder / "route"
    route.write_text("\n".join(["Host box", f"HostName {machine}", *lines, ""]))
    (project.folder / "ssh_config").write_text(f"Include {route}\n{project.bed.ssh_config.read_text()}")


def describe(project, **deploy):
    write(project, {"box": {"address": "h1"}}, ssh_config="ssh_config", **deploy)
    content = yaml.safe_load(project.file.read_text())
    del content["join"]["data_source"], content["join"]["data_path"]
    project.file.write_text(yaml.safe_dump(content))


def project_on(bed, folder, machine, **deploy):
    project = control_node(bed, folder)
    point(project, machine)
    describe(project, **deploy)
    return project


def codes(done):
    rows = json.loads(done.stdout)["hosts"]
    return {row["host"]: [found["code"] for found in row.get("findings", ())] for row in rows}


def test_a_shared_connection_serves_only_its_own_route(bed, tmp_path):
    for host in bed.hosts:
        host.write("/root/.flodl/clusters/default/hosts/box/logs/join.log", host.name)
    one, two = project_on(bed, tmp_path / "one", "h2"), project_on(bed, tmp_path / "two", "h3")
    sockets = bed.ssh_config.parent / "masters"

    def reached(project, *arguments):
        return project.json("logs", "box", *arguments)["logs"]["join"].strip()

    def reached_ad_hoc(project):
        done = project.run("ansible", "box", "-i", project.file, "-m", "raw", "-a", "hostname", cwd=REPO)
        return done.stdout.splitlines()[1].strip()

    assert [reached(one), reached(two), reached(one)] == ["h2", "h3", "h2"]
    assert len(list(sockets.iterdir())) == 2
    assert [reached_ad_hoc(one), reached_ad_hoc(two)] == ["h2", "h3"]

    point(one, "h1")
    assert reached(one) == "h1"

    inventory = tmp_path / "hosts.yml"
    variables = {"ansible_ssh_extra_args": "-o HostName=h3"}
    inventory.write_text(yaml.safe_dump({"all": {"hosts": {"box": variables}}}))
    assert reached(one, "-i", inventory) == "h3"

    for gate in ("h2", "h3"):  # box's own settings are the same both times
        unchecked = ("StrictHostKeyChecking no", "UserKnownHostsFile /dev/null")
        point(one, "127.0.0.1", "ProxyJump gate", *unchecked, "Host gate", f"HostName {gate}")
        assert reached(one) == gate


def test_another_machine_under_a_hosts_name_is_not_changed_until_the_old_one_is_forgotten(bed, tmp_path):
    ours, theirs = project_on(bed, tmp_path / "ours", "h2"), project_on(bed, tmp_path / "theirs", "h3")
    ours.cli("up")
    theirs.cli("up")
    before = processes(bed["h3"])[:1]
    assert before and processes(bed["h2"])

    point(ours, "h3")
    assert codes(ours.cli("down", "--purge", "--json", expect=2)) == {"box": ["wrong-machine"]}
    assert processes(bed["h3"])[:1] == before

    point(ours, "h1")  # a clone, which only its host key tells from h2
    bed["h1"].run("hostname h2; cat > /etc/machine-id", input=bed["h2"].run("cat /etc/machine-id").stdout)
    found, said = ours.refused(expect=2)
    assert (found, our_files(bed["h1"])) == ({"box": ["wrong-machine"]}, [])
    assert "fdl-deploy up --forget box" in said

    assert states(ours.json("up", "--forget", "box")) == {"box": "dialing"}
    bed["h1"].run("hostname renamed")
    assert states(ours.json("down")) == {"box": "down"}
    assert processes(bed["h1"]) == [] and processes(bed["h2"])


def test_a_renamed_or_mistyped_file_still_leads_to_its_cluster_and_to_no_other(bed, tmp_path):
    host, project = bed["h2"], project_on(bed, tmp_path / "project", "h2", name="old")
    project.cli("up")
    running = start_job(host)

    describe(project, name="old", stall_timout=5)
    shown = project.cli("status")
    assert "stall_timout" in shown.stderr and shown.stdout.startswith("old:")

    describe(project, name="new", home="/srv/flodl")
    assert project.json("status")["cluster"] == "old"
    assert project.refused()[0] == {"box": ["cluster-renamed"]}
    stranger = project_on(bed, tmp_path / "stranger", "h2", name="new")
    assert "the cluster old under /root/.flodl runs on" in stranger.cli("down").stdout
    stranger.file.write_text(project.file.read_text())
    project.file.rename(aside := project.folder / "aside")  # as on another control node
    assert codes(stranger.cli("down", "--json", expect=2)) == {"box": ["still-running"]}
    aside.rename(project.file)
    assert job(host) == running

    project.cli("down", "--purge")
    assert (job(host), processes(host), our_files(host)) == ("", [], ["/root/.flodl"])
    assert (
        host.run("find /root/.flodl -type f").stdout == "/root/.flodl/clusters/old/hosts/box/logs/join.log\n"
    )
    assert list(project.folder.rglob("roster-*")) == []


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_copy_of_the_file_keeps_the_old_cluster_and_a_rename_can_be_undone(bed, tmp_path):
    host, project = bed["h2"], project_on(bed, tmp_path / "project", "h2", name="old")
    project.cli("up")
    describe(project, name="new")
    project.cli("down")
    assert processes(host) == []
    describe(project, name="old", stall_timout=5)
    project.run("ansible-playbook", "playbooks/teardown.yml", "-i", project.file, cwd=REPO)
    describe(project, name="old")
    project.cli("up")

    copy = shutil.copy(project.file, project.folder / "old.yml")
    project.cli("up", "-f", copy)
    old = processes(host)[0]
    describe(project, name="new")
    project.cli("up")
    project.cli("down", "--purge")
    assert processes(host)[0] == old

    project.file.unlink()
    copy.write_text(copy.read_text().replace("name: old", "name: newer"))
    assert states(project.json("up", "--force", "-f", copy)) == {"box": "dialing"}
    units = host.run("ls /etc/systemd/system | grep flodl").stdout.split()
    assert units == ["flodl-newer-box-join.service"]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_down_tells_of_an_earlier_user_out_of_reach_and_retires_no_other_machine(bed, tmp_path):
    project = control_node(bed, tmp_path / "project")
    point(project, "h2")
    hosts = {"box": {"address": "h2"}, "h3": {"ssh": {"user": "op"}}}
    write(project, hosts, ssh_config="ssh_config")
    project.cli("up")

    point(project, "h1")
    write(project, {"h3": hosts["h3"]}, ssh_config="ssh_config")
    done = project.cli("up", "--json")
    assert states(json.loads(done.stdout))["box"] == "left" and "is not the one" in done.stderr

    bed["h3"].run(
        "echo DenyUsers op >/etc/ssh/sshd_config.d/op.conf; systemctl restart ssh; pkill -u op sshd"
    )
    write(project, {"h3": {}}, ssh_config="ssh_config")
    assert codes(project.cli("down", "--json", expect=1))["h3"] == ["still-running"]
    assert project.refused()[0] == {"h3": ["host-moved"]}

    point(project, "h2")
    bed["h3"].run("loginctl disable-linger op; systemctl stop user@$(id -u op)")
    assert states(project.json("down", "--forget", "h3")) == {"h3": "down", "box": "retired"}
    wait_until(lambda: not processes(bed["h2"]), "h2 to stop")
