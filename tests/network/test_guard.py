"""A launcher's ports under the private network. The public addresses exist only between these test hosts."""

import pytest

from flodl_modules.module_utils.network.settings import NetworkSettings
from tests.bed.process import wait_until
from tests.deploy.project import REPO

from .test_on_hosts import SUBNET, TOKEN, enrol, reached

pytestmark = [pytest.mark.hosts, pytest.mark.long]
PUBLIC = "203.0.114."
LAUNCHER = """
import pathlib, socket, sys, time
sys.path.insert(0, "/mnt/code")
from flodl_modules.module_utils.agent import route
route.GUARD_WAIT = float(sys.argv[2])
route.require_no_public_address("default")
listener = socket.create_server(("", 29500))
socket.create_connection((sys.argv[1], 22), 60).recv(1)
pathlib.Path("/tmp/listens").touch()
time.sleep(600)
"""


def test_a_launcher_starts_beside_a_public_address_where_nobody_can_call_it(make_bed):
    with make_bed(2, binds={"/mnt/code/flodl_modules": REPO / "flodl_modules"}) as bed:
        ours, other = bed.hosts
        for number, host in enumerate(bed.hosts, 1):
            host.run(f"ip address add {PUBLIC}{number}/24 dev eth0")
        settings = NetworkSettings("default", "h1", SUBNET, 21820, 1360, True, ["h1"])
        assert enrol(ours, settings.to_json(), TOKEN) == ""
        ours.write("/tmp/launcher.py", LAUNCHER)
        command = f"python3 -B /tmp/launcher.py {PUBLIC}2"
        assert "public-address" in ours.run(f"{command} 0", check=False).stderr  # outside the agent's unit

        for _ in range(2):  # a restart gives it another cgroup
            ours.run(f"rm -f /tmp/listens; systemd-run --collect --unit flodl-default-h1-join {command} 120")
            wait_until(lambda: not ours.run("test -e /tmp/listens", check=False).returncode, "the launcher")
            assert reached(other, f"{PUBLIC}1:29500") == []
            for place in (f"{PUBLIC}1:22", f"{ours.address}:29500"):
                wait_until(lambda: reached(other, place), place)  # noqa: B023
            other.run(f"ip route add {ours.address} dev eth0 src {PUBLIC}2")  # as if a cloud forwarded it
            wait_until(lambda: reached(other, f"{ours.address}:22"), "SSH")
            assert reached(other, f"{ours.address}:29500") == []
            other.run(f"ip route delete {ours.address}")
            ours.run("systemctl stop flodl-default-h1-join")
