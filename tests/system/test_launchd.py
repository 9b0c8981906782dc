"""A Mac's services, with real agents under a stand-in for launchctl."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from flodl_deploy.supply.app import pack
from flodl_modules.module_utils.base.account import Account
from flodl_modules.module_utils.base.commands import wait_for
from flodl_modules.module_utils.base.files import digest, write_json
from flodl_modules.module_utils.base.layout import APP, Layout
from flodl_modules.module_utils.base.site import Site
from flodl_modules.module_utils.deploy.services import ensure_services
from flodl_modules.module_utils.deploy.written import saved_units
from flodl_modules.module_utils.system import launchd, services
from flodl_modules.module_utils.teardown.stop import stop

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="launch daemons need root")


@pytest.fixture
def mac(tmp_path, monkeypatch):
    for name in ("bin", "state", "daemons"):
        (tmp_path / name).mkdir()
    program = Path(__file__).with_name("launchctl.py").read_text()
    (tmp_path / "bin/launchctl").write_text(f"#!{sys.executable} -IS\n{program}")
    (tmp_path / "bin/launchctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("LAUNCHD", str(tmp_path / "state"))
    monkeypatch.setattr(launchd, "DAEMONS", tmp_path / "daemons")
    monkeypatch.setattr(services, "is_mac", lambda: True)
    account = Account("root", 0, 0, tmp_path / "R&D <home> $x")
    site = Site("test-mac", "mini", account, Layout.of(account, "flodl", "test-mac", "mini"))
    yield site
    launchd.Daemons(site).stop("node")


def release(site, version):
    manifest = {"version": version, "services": {"node": {"module": "idle", "env": {}, "settings": {}}}}
    folder = site.layout.releases / digest(manifest)
    write_json(folder / "release.json", manifest)
    (folder / APP).write_bytes(b"".join(pack((), {}).parts))
    with zipfile.ZipFile(folder / APP, "a") as app:
        app.writestr("idle.py", "import time; time.sleep(600)")
    (folder / "env/bin").mkdir(parents=True)
    (folder / "env/bin/python").symlink_to(os.path.realpath(sys.executable))
    return folder.name


def deploy(site, name, check=False):
    return ensure_services(site, name, check=check).steps


def agent(site):
    assert wait_for(lambda: site.running().get("node", {}).get("child"), 60)
    return site.running()["node"]


def test_a_daemon_is_installed_repaired_restarted_and_removed(mac):
    daemons, first = launchd.Daemons(mac), release(mac, 1)
    file, foreseen = daemons.file("node"), deploy(mac, first, check=True)
    assert not file.exists()
    assert deploy(mac, first) == foreseen and "install the unit of node" in foreseen
    running = agent(mac)
    assert deploy(mac, first) == []

    file.write_text(file.read_text().replace("Interactive", "Background"))
    daemons.disable("node")
    assert deploy(mac, first) == ["restore the unit of node: it differs and is disabled"]
    assert agent(mac) == running and deploy(mac, first) == []
    assert ["Background" in saved.read_text() for saved in saved_units(mac)] == [True]

    second = release(mac, 2)
    assert deploy(mac, second) == ["activate the new release", "restart node"]
    assert agent(mac)["release"] == second

    (mac.layout.state / "services.json").unlink()
    assert stop(mac, check=False) == ["remove node"]
    assert not file.exists() and mac.running() == {}


def test_a_daemons_file_alone_starts_its_agent_at_boot(mac):
    name = release(mac, 1)
    deploy(mac, name)
    launchd.Daemons(mac).stop("node")
    for note in Path(os.environ["LAUNCHD"]).glob("*.settling"):
        note.unlink()

    for file in launchd.DAEMONS.glob("*.plist"):
        subprocess.run(["launchctl", "bootstrap", "system", file], check=True)

    assert agent(mac)["release"] == name


def test_a_mac_without_root_gets_a_plain_process(mac):
    assert services.choose_kind(mac.account, root=False) == services.PROCESS
