"""Where a driver's key comes from, and what the role leaves alone. Nothing here writes outside its folder."""

import http.server
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from flodl_modules.action import drivers_reboot
from flodl_modules.module_utils.drivers import ensure, recipes
from flodl_modules.module_utils.drivers.recipes import DriverSettings, recipe_for
from flodl_modules.module_utils.drivers.repositories import AptRepository

from .test_choice import KEY, NOBLE, code_of, put

URL = f"{recipes.NVIDIA_SITE}/ubuntu2404/x86_64/"
KEYRING = f"deb [signed-by=/usr/share/keyrings/cuda-archive-keyring.gpg] {URL} /\n"


def no_packages(command):
    return 0, []


def test_the_key_comes_from_the_vendor_and_never_from_a_mirror(tmp_path, monkeypatch):
    def fetch(settings):
        return ensure._Driver(
            "nvidia", settings, {}, NOBLE, no_packages, baking=False, stall=120
        )._fetch_key()

    put(tmp_path, {"ubuntu2404/x86_64/3bf863cc.pub": KEY})
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        site = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(recipes, "NVIDIA_SITE", site)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.handle_request, daemon=True).start()

        assert fetch(DriverSettings()) == KEY
        assert code_of(lambda: fetch(DriverSettings(mirror=site))) == "missing-key"


@pytest.fixture
def apt(tmp_path, monkeypatch):
    monkeypatch.setattr(AptRepository, "SOURCES", tmp_path / "sources.list")
    return AptRepository(recipe_for("nvidia", DriverSettings(), NOBLE, None), no_packages)


@pytest.mark.parametrize(
    ("file", "text", "serves"),
    [
        ("sources.list.d/cuda-ubuntu2404-x86_64.list", KEYRING, True),
        ("sources.list", KEYRING, True),
        ("sources.list.d/cuda.sources", f"Types: deb\nURIs: {URL}\nSuites: /\n", True),
        ("sources.list.d/cuda.sources", f"Types: deb\nURIs: {URL}\nSuites: /\nEnabled: no\n", False),
        ("sources.list.d/cuda.list", f"# {KEYRING}", False),
        ("sources.list.d/cuda.list.save", KEYRING, False),
        ("sources.list.d/cuda.list", KEYRING.replace("2404", "2204"), False),
    ],
)
def test_an_entry_that_apt_has_already_serves_in_place_of_ours(apt, tmp_path, file, text, serves):
    put(tmp_path, {file: text})

    (own,) = apt.source_files().values()

    assert (own is None) == serves


def test_an_entry_that_checks_no_signature_is_refused(apt, tmp_path):
    put(tmp_path, {"sources.list": f"deb [trusted=yes] {URL} /\n"})

    assert code_of(apt.source_files) == "driver-unsigned"


@pytest.mark.parametrize(("version", "code"), [(None, "driver-unmanaged"), ("580", "driver-pending")])
def test_a_driver_from_elsewhere_is_left_alone_unless_a_version_is_named(
    tmp_path, monkeypatch, version, code
):
    put(tmp_path, {"loaded/nvidia/version": "550.54.15\n"})
    monkeypatch.setattr(ensure, "LOADED", tmp_path / "loaded")
    monkeypatch.setattr(ensure, "STATE", tmp_path / "state")
    monkeypatch.setattr(ensure, "read_machine", lambda: NOBLE)
    monkeypatch.setattr(ensure, "run_when_unlocked", lambda _, command: no_packages(command))

    done = ensure.ensure_drivers(
        {"nvidia": DriverSettings(version)}, lambda: "a job", baking=False, stall=1, check=True
    )

    assert (done.steps, done.reboot, [one["code"] for one in done.findings]) == ([], False, [code])


@pytest.mark.parametrize(
    ("controls", "playing", "told", "reboots"),
    [
        (True, "ab", {"job": None}, True),
        (True, "ab", {"job": "a training job"}, False),
        (True, "ab", {}, False),  # it did not answer
        (True, "a", {"job": None}, False),
        (False, "ab", {"job": "a training job"}, True),
    ],
)
def test_a_controller_reboots_only_if_no_host_may_have_a_job(
    tmp_path, monkeypatch, controls, playing, told, reboots
):
    rebooted = []

    class Action(drivers_reboot.ActionModule):
        name = "a"
        cluster = SimpleNamespace(
            drivers=SimpleNamespace(reboot=True), hosts=[SimpleNamespace(name=name) for name in "ab"]
        )

        def __init__(self):
            self._task, self._connection = SimpleNamespace(check_mode=False), SimpleNamespace(transport="ssh")
            self.variables = {"ansible_play_hosts": list(playing)}

        def converge(self, **_):
            return {"reboot": not rebooted, "controls": controls, "boot": "another", "findings": []}

        def fact(self, host, name):
            return told

        def _reboot(self):
            rebooted.append(self.name)

    monkeypatch.setattr(drivers_reboot, "run_folder", lambda: tmp_path)

    assert Action().act().get("changed", False) == bool(rebooted) == reboots
