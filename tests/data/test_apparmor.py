"""AppArmor's profile of fusermount3, in the shape that Ubuntu gives it, on a made-up disk."""

import os
import subprocess
from pathlib import Path

import pytest

from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.data.apparmor import FuseProfile

POINT = Path("/flodl/data")
OPTIONS = "fstype=@{fuse_types} options=(nosuid,nodev) options in (ro,rw,noatime)"
PLACES = ["@{HOME}/**/", "/mnt/{,**/}", "@{run}/user/@{uid}/**/", "/tmp/**/"]
TUNABLES = """\
@{HOME}=@{HOMEDIRS}/*/ /root/
@{HOMEDIRS}=/home/
@{HOMEDIRS}+=/nfs/people/  # a site's own
@{run}=/run/ /var/run/
@{uid}={[0-9],[1-9][0-9][0-9][0-9]}
"""


@pytest.fixture
def profile(tmp_path, monkeypatch):
    profile, rules = FuseProfile(tmp_path), "".join(f"  mount {OPTIONS} -> {one},\n" for one in PLACES)
    head = "@{fuse_types} = {fuse,fuse.*}\nprofile fusermount3 /usr/bin/fusermount3 {\n"
    write_atomically(profile.file, f"{head}{rules}  include if exists <local/fusermount3>\n}}\n")
    write_atomically(profile.file.parent / "tunables/home", TUNABLES)
    write_atomically(tmp_path / "sys/module/apparmor/parameters/enabled", "Y\n")
    # The real one would load the profile into this machine's kernel.
    parser = f'#!/bin/sh\necho "$@" >>{tmp_path}/loads; ! grep -qs broken {profile.local}\n'
    write_atomically(tmp_path / "bin/apparmor_parser", parser, 0o755)
    write_atomically(tmp_path / "bin/sudo", '#!/bin/sh\nexec "$@"\n', 0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return profile


def test_the_profiles_own_rules_decide_where_a_mount_is_forbidden(profile):
    allowed = ["/home/op/data", "/root/a/b", "/nfs/people/op/data", "/mnt", "/mnt/a", "/run/user/1000/a"]
    forbidden = ["/flodl/data", "/home/op", "/mntx", "/srv/mnt/a", "/run/user/op/a"]

    assert [one for one in allowed + forbidden if profile.forbids(Path(one))] == forbidden


@pytest.mark.parametrize("point", [POINT, Path('/my "data"/{a,b}*\n@{HOME}')])
def test_root_allows_one_mount_point_once_and_takes_back_only_its_own_lines(profile, point):
    write_atomically(profile.local, "/etc/site.conf r,\n")
    foreseen = profile.allow(point, check=True)
    assert profile.forbids(point)

    assert profile.allow(point, check=False) == foreseen != []
    assert profile.allow(point, check=False) == [] and profile.forbids(point.parent / "other")
    assert (profile.root / "loads").read_text() == f"-r {profile.file}\n"

    profile.withdraw(point)
    assert profile.local.read_text() == "/etc/site.conf r,\n"


def test_without_root_the_refusal_has_a_command_that_works(profile):
    profile.local.parent.mkdir()
    with pytest.raises(Refusal, match="needs-root") as refused:
        profile.require(POINT)

    subprocess.run(refused.value.findings[0].fix.partition("run: ")[2], shell=True, check=True)

    assert not profile.forbids(POINT)


def test_a_profile_that_does_not_load_is_left_as_it_was(profile):
    write_atomically(profile.local, "broken\n")

    with pytest.raises(Refusal, match="mount-failed"):
        profile.allow(POINT, check=False)

    assert profile.local.read_text() == "broken\n"


def test_a_profile_that_is_absent_or_switched_off_forbids_nothing(profile, tmp_path):
    write_atomically(profile.file.parent / "disable/fusermount3", "")

    assert not profile.forbids(POINT) and not FuseProfile(tmp_path / "other").forbids(POINT)
