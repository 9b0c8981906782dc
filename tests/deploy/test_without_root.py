"""A user without sudo, on hosts that share a home and sit behind a bastion, from an inventory of her own.

h2 has Python 3.8, h3 refuses linger, and h4 is the bastion. The tests share one cluster.
"""

import pytest

from tests.bed.process import wait_until
from tests.pythons import OLDEST, install_python
from tests.teardown.snapshot import snapshot, undocumented

from . import redeploys
from .project import Project, changes, node, our_files, processes

pytestmark = pytest.mark.hosts
HOSTS = ["h1", "h2", "h3"]
NO_LINGER = "polkit.addRule(function(action) { if (/linger/.test(action.id)) return polkit.Result.NO; });\n"


@pytest.fixture(scope="module")
def python38(tmp_path_factory):
    return install_python(tmp_path_factory.mktemp("python38"), OLDEST)


@pytest.fixture(scope="module")
def project(make_bed, cache, python38, tmp_path_factory):
    with make_bed(4, shared=["/home/op"], binds={"/opt/python38": python38}) as bed:
        bed["h2"].hide("/usr/bin/python3*")
        bed["h2"].run("ln -s /opt/python38/bin/python3.8 /usr/bin/python3")
        bed["h3"].write("/etc/polkit-1/rules.d/10-no-linger.rules", NO_LINGER)
        for name in HOSTS:
            rule = "ip saddr 198.18.0.254 drop"
            bed[name].run(f"nft 'table ip f {{ chain i {{ type filter hook input priority 0; {rule}; }}; }}'")
        project = Project(tmp_path_factory.mktemp("op"), cache, bed)
        (project.folder / "ssh config").write_text(
            f"Host h1 h2 h3\n  ProxyJump h4\nHost *\n{bed.ssh_config.read_text()}"
        )
        (project.folder / "hosts.ini").write_text("[lab]\nh1\nh2\nh3\n[other]\nh4\n")
        (project.folder / "key").write_text(redeploys.OWN_KEY)
        (project.folder / "group_vars").mkdir()
        (project.folder / "group_vars/lab.yml").write_text("ansible_user: op\nflodl_precision: mxfp4\n")
        project.before = {name: snapshot(bed[name]) for name in HOSTS}
        yield project


def deploy(project, model, expect=0, **settings):
    project.write(
        model,
        [node(name, user="nobody") for name in HOSTS],
        ssh_config="ssh config",
        api_key_file="key",
        **settings,
    )
    arguments = ["-i", "hosts.ini", "flodl.cluster.deploy", "-e", "flodl_config=fdl.cluster.yml"]
    return project.run("ansible-playbook", *arguments, expect=expect)


def test_what_needs_root_is_printed_for_an_admin_before_anything_changes(project, tiny):
    run = deploy(project, tiny, expect=2, home="/opt/lab flodl")

    assert "sudo install -d -o op '/opt/lab flodl'" in run.stdout
    assert [our_files(project.bed[name]) for name in HOSTS] == [[], [], []]
    assert project.bed["h1"].run("ls /var/lib/systemd/linger", check=False).stdout == ""


def test_every_host_ends_joined_and_the_verdict_names_the_one_that_cannot_come_back(project, tiny):
    run = deploy(project, tiny)

    assert "h1: joined\nh2: joined\nh3: joined; op may not linger" in run.stdout
    assert "sudo loginctl enable-linger op" in run.stdout
    assert (
        project.bed["h1"].run("systemctl --user is-active flodl-default-h1-controller", user="op").stdout
        == "active\n"
    )
    assert processes(project.bed["h4"]) == []


def test_group_vars_win_over_the_file_and_commands_pass_the_bastion(project):
    assert [stage["precision"] for stage in project.json("status")["stages"]] == ["mxfp4"] * 3
    assert len(project.json("generate", "--raw", "--max-tokens", 3, "Hi")["token_ids"]) == 3


def test_the_disks_hold_the_weights_at_the_nodes_precision(project, tiny):
    listing = project.bed["h1"].run("find ~/models -type f ! -name ledger.json -printf '%f %s\\n'", user="op")
    sizes = {name: int(size) for name, size in map(str.split, listing.stdout.splitlines())}
    assert {name.split(".")[1] for name in sizes if name.startswith("layer")} == {"e2m1-e8m0"}
    assert sum(sizes.values()) < 0.2 * sum(file.stat().st_size for file in tiny.glob("*.safetensors"))


def test_only_the_host_with_an_old_python_is_sent_one(project):
    host = project.bed["h2"]
    assert host.run("python3 -V").stdout.startswith("Python 3.8")
    assert host.run("cd ~/.flodl/clusters/default/hosts; ls -d */pythons", user="op").stdout == "h2/pythons\n"


def test_a_second_run_changes_and_restarts_nothing(project, tiny):
    before = [processes(host) for host in project.bed.hosts]
    assert changes(deploy(project, tiny)) == dict.fromkeys(HOSTS, 0)
    assert [processes(host) for host in project.bed.hosts] == before


def test_a_new_token_restarts_the_controller_and_fails_no_request(project, tiny):
    redeploys.change_the_token(project, tiny, "-i", "hosts.ini")


def test_a_node_that_cannot_start_brings_the_old_version_back_which_answers_what_was_held(project, tiny):
    redeploys.fail_and_roll_back(project, tiny, "h2", redeploys.BREAKS_A_NODE, "-i", "hosts.ini")


def test_after_a_reboot_a_host_starts_its_own_services_and_not_its_neighbours(project):
    epoch = project.json("status")["epoch"]
    project.bed["h2"].kill()
    project.bed["h2"].boot()

    wait_until(lambda: len(processes(project.bed["h2"])) == 2, "h2's agent and stage")
    wait_until(lambda: project.json("status", expect=None)["epoch"] > epoch, "a new epoch")
    wait_until(project.is_serving, "the cluster to serve again")

    running = project.bed["h2"].run(
        "systemctl --user --no-legend --plain --state=active list-units 'flodl-*'", user="op"
    )
    assert [line.split()[0] for line in running.stdout.splitlines()] == ["flodl-default-h2-node-9100.service"]


def test_hosts_that_share_a_home_purge_it_together_and_stop_lingering(project):
    arguments = ["-i", "hosts.ini", "flodl.cluster.teardown", "-e", "flodl_config=fdl.cluster.yml"]

    project.run("ansible-playbook", *arguments, "-e", "flodl_purge=true")

    for name in HOSTS:
        assert undocumented(project.bed[name], project.before[name]) == []
        assert processes(project.bed[name]) == []
