"""The role `drivers` on real apt (h1) and real dnf (h2). The tests share the hosts, in this order.

Both have an H100 and an MI300X. h1 also has an NVSwitch, and h2 runs nouveau, so it needs a reboot.
"""

import json
import re

import pytest

from tests.deploy.project import Project, changes

from .support import H100, MI300X, NVSWITCH, Mirror, give_cards

pytestmark = pytest.mark.hosts
SECURE_BOOT = "/srv/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
PACKAGES = {"h1": "dpkg-query -W '*nvidia*' 'amdgpu*'", "h2": "rpm -qa '*nvidia*' 'amdgpu*' | sort"}
OURS = (
    "find /etc/apt /etc/yum.repos.d /etc/pki /etc/systemd/system /var/lib -maxdepth 3 -type f -path '*flodl*'"
)
# As the agent of a pipeline's stage looks in /proc.
STAGE = (
    "systemd-run -q --unit stage python3 -c 'import time; time.sleep(900)' app.pyz agent /srv/other node-9100"
)


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory):
    mirror = Mirror(tmp_path_factory.mktemp("mirror"))
    with make_bed(2, binds={"/srv/mirror": mirror.root}) as bed:
        give_cards(bed["h1"], "apt", H100, NVSWITCH, MI300X)
        give_cards(bed["h2"], "dnf", H100, MI300X, nouveau=True)
        project = Project(tmp_path_factory.mktemp("drivers"), None, bed)
        project.mirror = mirror
        play = {"hosts": "all", "gather_facts": False, "roles": ["flodl.cluster.drivers"]}
        (project.folder / "play.yml").write_text(json.dumps([play]))
        project.env["ANSIBLE_INVENTORY_ENABLED"] = "flodl.cluster.fdl"
        yield project


def write(project, *, key=None, reboot=False, **nvidia):
    key = str(key or project.mirror.key)
    vendors = {name: {"mirror": f"file:///srv/mirror/{name}", "key": key} for name in ("nvidia", "amd")}
    vendors["nvidia"].update(nvidia)
    deploy = {
        "ssh_config": str(project.bed.ssh_config),
        "hosts": {name: {"ssh": name} for name in PACKAGES},
        "drivers": {"reboot": reboot, **vendors},
    }
    project.file.write_text(json.dumps({"deploy": deploy}))


def play(project, *arguments, expect=0):
    done = project.run("ansible-playbook", "-i", project.file, "play.yml", *arguments, expect=expect)
    print(done.output)
    return done


def failed_with(code, done):
    return sorted(re.findall(rf"^fatal: \[(\w+)\].*\[{code}\]", done.stdout, re.MULTILINE))


def on_each(project, script):
    return [host.run(script, check=False).stdout.strip() for host in project.bed.hosts]


def packages(project):
    return [project.bed[name].run(query, check=False).stdout for name, query in PACKAGES.items()]


def boots(project):
    return [host.power.boots for host in project.bed.hosts]


def test_secure_boot_on_one_host_stops_a_deploy_before_any_has_changed(project):
    write(project)
    project.bed["h2"].write(SECURE_BOOT, "\6\0\0\0\1")
    codes, said = project.refused(expect=2)
    project.bed["h2"].hide(SECURE_BOOT)
    assert codes == {"h2": ["secure-boot"]} and "mokutil --import /var/lib/dkms/mok.pub" in said
    assert on_each(project, OURS) == ["", ""]


def test_packages_that_another_key_has_signed_are_refused_and_no_repository_stays(project):
    write(project, key=project.mirror.other_key)
    before = packages(project)
    assert failed_with("driver-unsigned", play(project, expect=2)) == ["h1", "h2"]
    assert packages(project) == before and on_each(project, OURS) == ["", ""]


def test_check_mode_names_the_work_and_does_none(project):
    write(project, reboot=True)
    rows = project.json("up", "--check", expect=1)["hosts"]
    assert [(row["state"], row["steps"].count("reboot")) for row in rows] == [("differs", 0), ("differs", 1)]
    assert all("install NVIDIA's driver 580" in row["steps"][0] for row in rows)
    assert on_each(project, OURS) == ["", ""] and boots(project) == [1, 1]


def test_each_host_gets_the_newest_whole_driver_and_a_reboot_waits_for_permission(project):
    write(project)
    assert failed_with("reboot-needed", play(project, expect=2)) == ["h2"]
    assert boots(project) == [1, 1]
    write(project, reboot=True)
    assert changes(play(project)) == {"h1": 0, "h2": 1} and boots(project) == [1, 2]
    loaded = on_each(project, "cat /sys/module/{nvidia,amdgpu}/version | xargs")
    assert loaded == ["580.95.05 7.1.9", "580.105.08 7.1.9"]
    assert "nvidia-fabricmanager\t580.95.05-1" in packages(project)[0]
    units = on_each(project, "systemctl is-active nvidia-{persistenced,fabricmanager} | xargs")
    assert units == ["active active", "active inactive"]
    project.bed["h2"].run("rpm -q kernel-devel-matched-5.14.0")


def test_a_second_run_changes_nothing_and_the_pins_hold_off_an_upgrade(project):
    before = packages(project)
    project.bed["h1"].run("apt-get -y dist-upgrade")
    project.bed["h2"].run("dnf -y upgrade")
    assert changes(play(project)) == {"h1": 0, "h2": 0}
    assert packages(project) == before and boots(project) == [1, 2]
    project.bed["h2"].run("grep -x 'theirs-0:1-1.*' /etc/dnf/plugins/versionlock.list")


def test_a_new_branch_waits_for_a_job(project):
    write(project, reboot=True, version="595")
    before = packages(project)
    on_each(project, STAGE)
    assert play(project).stderr.count("[driver-pending]") == 2
    assert packages(project) == before and boots(project) == [1, 2]


@pytest.mark.long
def test_it_then_replaces_the_old_one_and_hosts_reboot_in_turn(project):
    on_each(project, "systemctl stop stage")
    play(project)
    assert on_each(project, "cat /sys/module/nvidia/version") == ["595.71.05"] * 2
    assert not any("580." in listing for listing in packages(project)) and boots(project) == [2, 3]
    went_down = on_each(project, "journalctl -q -b -1 -n 1 -o short-unix | cut -d' ' -f1")
    came_up = on_each(project, "stat -c %.3Y /run/bed-ready")
    assert min(map(float, came_up)) < max(map(float, went_down))


@pytest.mark.long
def test_the_other_kind_of_module_takes_the_place_of_the_first_while_agents_are_held(project):
    write(project, version="595", modules="proprietary")
    on_each(project, "echo 'ls /run | grep flodl-drivers >>/srv/holds; true' >/tmp/first")
    on_each(project, "sed -i '1r /tmp/first' /usr/local/sbin/modinfo")
    assert failed_with("reboot-needed", play(project, expect=2)) == ["h1", "h2"]
    installed = on_each(project, "dpkg -l '*nvidia*dkms' | grep ^ii; rpm -qa 'kmod-*'")
    assert "nvidia-kernel-dkms" in installed[0] and "kmod-nvidia-latest-dkms" in installed[1]
    assert "open" not in "".join(installed)
    assert all(on_each(project, "cat /srv/holds")) and not any(on_each(project, "ls /run/flodl-drivers.*"))


@pytest.mark.long
def test_a_builder_without_cards_gets_the_named_driver_and_keeps_no_signing_key(project):
    write(project, version="580.65.06")
    on_each(project, "rm -r /srv/pci/* /var/lib/flodl-drivers")
    on_each(project, "echo 'mkdir -p /var/lib/dkms; touch /var/lib/dkms/mok.key' >>/usr/local/sbin/dkms")
    assert changes(play(project, "-e", "flodl_baking=true")) == {"h1": 1, "h2": 1}
    assert on_each(project, "cat /lib/modules/*/updates/nvidia.version") == ["580.65.06"] * 2
    assert on_each(project, "ls /var/lib/dkms") == ["", ""] and boots(project) == [2, 3]
