"""Hosts that come and go under floDl's workload. h3 is a login without root."""

import json

import pytest

from tests.bed.process import wait_until
from tests.deploy.project import processes
from tests.drift.support import snapshot

from .support import authorized, control_node, job, prepare, rows, start_job, traces, write

pytestmark = pytest.mark.hosts
AS_OP = {"ssh": {"user": "op"}}
STAYS = ("dialing", False)


def test_hosts_that_leave_the_file_are_retired_by_any_control_node_and_finish_their_job(make_bed, tmp_path):
    with make_bed(4) as bed:
        prepare(bed)
        first, second = control_node(bed, tmp_path / "first"), control_node(bed, tmp_path / "second")
        write(first, {"h2": {}, "h3": AS_OP, "h4": {"user": "op"}})
        first.cli("up")
        running, staying = start_job(bed["h4"]), processes(bed["h2"])[:2]
        assert authorized(bed) == ["h2", "h3", "h4"] and traces(bed["h3"])
        write(second, {"h2": {}})

        before = snapshot(second)
        checked = second.json("up", "--check", expect=1)
        assert rows(checked) == {"h2": ("unchanged", False), "h3": ("differs", True), "h4": ("differs", True)}
        assert snapshot(second) ^ before == set()

        assert rows(second.json("up")) == {"h2": STAYS, "h3": ("retired", True), "h4": ("retiring", True)}
        assert (traces(bed["h3"]), authorized(bed)) == ([], ["h2", "h4"])
        assert (job(bed["h4"]), processes(bed["h2"])[:2]) == (running, staying)
        assert bed["h4"].run("ls /etc/systemd/system/*.wants | grep join", check=False).stdout == ""

        bed["h4"].run("rm /srv/job")
        wait_until(lambda: traces(bed["h4"]) == [], "h4 to stop by itself")
        write(first, {"h2": {}})  # its own roster is behind
        assert rows(first.json("up")) == {"h2": STAYS, "h4": ("retired", True)}
        assert authorized(bed) == ["h2"]


@pytest.fixture
def project(make_bed, tmp_path):
    with make_bed(3) as bed:
        prepare(bed)
        yield control_node(bed, tmp_path / "project")


@pytest.mark.timeout(1800)
def test_a_limit_a_change_of_mind_a_dead_host_and_force(project):
    bed, both = project.bed, {"h2": {}, "h3": AS_OP}
    write(project, {"h2": {}})
    project.cli("up")
    running = start_job(bed["h2"])
    write(project, both)
    assert rows(project.json("up")) == {"h2": STAYS, "h3": ("dialing", True)}
    before = snapshot(project)
    assert rows(project.json("up", "--limit", "h3")) == {"h3": STAYS}
    assert snapshot(project) ^ before == set()

    write(project, {"h3": AS_OP})
    assert rows(project.json("up"))["h2"] == ("retiring", True)
    write(project, both)
    project.cli("up")
    assert job(bed["h2"]) == running
    bed["h2"].run("rm /srv/job; sleep 6; systemctl is-enabled flodl-default-h2-join")
    assert processes(bed["h2"])[:2]

    start_job(bed["h2"])
    write(project, {"h3": AS_OP})
    assert rows(project.json("up", "--force"))["h2"] == ("retired", True)
    assert (traces(bed["h2"]), job(bed["h2"])) == ([], "")

    write(project, {"h2": {}})
    bed["h2"].run("rm /srv/job")
    bed["h3"].kill()
    for _ in range(2):
        done = project.cli("up", "--json")
        assert rows(json.loads(done.stdout))["h3"] == ("left", False) and "host-not-retired" in done.stderr
    assert project.refused("--forget", "h2", expect=2)[0] == {"h2": ["not-in-cluster"]}
    assert rows(project.json("up", "--forget", "h3"))["h3"] == ("forgotten", True)
    assert (rows(project.json("up")), authorized(bed)) == ({"h2": STAYS}, ["h2"])


@pytest.mark.timeout(1800)
def test_a_new_name_home_or_user_and_a_purge_of_them_all(project):
    bed, host = project.bed, project.bed["h2"]
    write(project, {"h2": {}, "h3": {}})
    project.cli("up")
    running, renamed = start_job(host), {"ssh": {"target": "h2"}}

    write(project, {"gpu": renamed, "h3": {}})
    assert ["host-moved"] in project.refused()[0].values() and job(host) == running
    host.run("rm /srv/job")
    assert rows(project.json("up")) == {"gpu": ("dialing", True), "h3": STAYS, "h2": ("retired", True)}

    write(project, {"gpu": {**renamed, "user": "op", "home": "/srv/flodl"}, "h3": {}})
    assert rows(project.json("up")) == {"gpu": ("dialing", True), "h3": STAYS}
    assert host.run("ps -o user= -p " + ",".join(processes(host)[:2])).stdout.split() == ["op", "op"]
    assert (host.run("findmnt -no TARGET -t fuse.sshfs").stdout, authorized(bed)) == (
        "/home/op/data\n",
        ["gpu", "h3"],
    )

    write(project, {"gpu": {**renamed, "user": "op", "home": "/srv/flodl"}})
    assert rows(project.json("up", "--limit", "gpu"))["gpu"] == STAYS  # the limit leaves nobody out
    assert rows(project.json("down", "--purge"))["h3"] == ("purged", True)
    left = (
        "find /root/.flodl /home/op/.flodl /srv/flodl /etc/systemd/system/flodl-* ! -type d ! -name join.log"
    )
    assert [bed[name].run(left, check=False).stdout for name in ("h2", "h3")] == ["", ""]
    assert (authorized(bed), list(project.folder.rglob("roster-*"))) == ([], [])


@pytest.mark.timeout(1800)
def test_two_clusters_share_a_home_and_each_keeps_its_own_libtorch(project, tmp_path):
    host, other = project.bed["h2"], control_node(project.bed, tmp_path / "other")
    write(project, {"h2": {}}, name="one")
    write(other, {"h2": {}}, name="two", libtorch="cu128")
    project.cli("up")
    other.cli("up")

    project.cli("up", "--check")
    other.cli("up", "--check")
    host.run("rm /tmp/library-*; systemctl restart 'flodl-*-join.service'")

    def both():  # each try of a job writes its file anew
        found = host.run("cat /tmp/library-one /tmp/library-two", check=False).stdout.split()
        return len(found) == 2 and found

    libraries = wait_until(both, "both jobs")
    assert [path.split("/")[-2] for path in libraries] == ["cpu", "cu128"]

    project.cli("down", "--purge")
    assert host.run("cat ~/data/a").stdout == "sample\n"
    assert rows(other.json("up"))["h2"][0] == "dialing"
