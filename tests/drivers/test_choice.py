"""Which driver a machine gets, and what the file may say of it."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.config import load_cluster
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.drivers.machine import Machine, read_machine, require_loadable, version_key
from flodl_modules.module_utils.drivers.recipes import DriverSettings, choose, recipe_for, vendors_for
from flodl_modules.module_utils.drivers.repositories import AptRepository

from .support import H100, MI300X, NVSWITCH, pci_device

V100, T4, B200 = 0x1DB6, 0x1EB8, 0x2901
NOBLE = Machine("ubuntu", "24.04", "x86_64", "6.8.0-1-generic", nvidia=[0x2330])
KEY = "-----BEGIN PGP PUBLIC KEY BLOCK-----\n"


def put(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def code_of(work):
    with pytest.raises(Refusal) as caught:
        work()
    return caught.value.findings[0].code


def test_cards_are_found_without_a_driver_and_built_in_or_ancient_graphics_are_not(tmp_path):
    ryzen, kepler = ("0x1002", "0x164e", "0x030000"), ("0x10de", "0x128b", "0x030000")
    polaris, cedar = ("0x1002", "0x67df", "0x030000"), ("0x1002", "0x68f9", "0x030000")
    for number, device in enumerate([H100, NVSWITCH, MI300X, ryzen, kepler, polaris, cedar]):
        put(tmp_path / "sys/bus/pci/devices", pci_device(number, *device))
    put(tmp_path, {"etc/os-release": 'ID="almalinux"\nID_LIKE="rhel centos fedora"\nVERSION_ID="9.6"\n'})
    put(tmp_path, {f"lib/modules/5.14.0-{build}.el9/kernel/x": "" for build in (70, 570)})
    found = replace(read_machine(tmp_path), arch="")
    assert found == Machine("rhel", "9.6", "", "5.14.0-570.el9", [0x2330], [0x74A1], "switches")


@pytest.mark.parametrize(
    ("machine", "place", "version", "package"),
    [
        ({}, "ubuntu2404/x86_64", "580", "nvidia-open"),
        ({"nvidia": [V100, T4]}, "ubuntu2404/x86_64", "580", "cuda-drivers"),
        ({"release": "26.04", "arch": "aarch64"}, "ubuntu2604/sbsa", "595", "nvidia-open"),
        (
            {"family": "debian", "release": "12", "nvidia": [V100]},
            "debian12/x86_64",
            "580",
            "nvidia-kernel-dkms",
        ),
        (
            {"family": "rhel", "release": "8.10", "nvidia": [V100]},
            "rhel8/x86_64",
            "580",
            "kmod-nvidia-latest-dkms",
        ),
        ({"family": "rhel", "release": "10.1"}, "rhel10/x86_64", "580", "kmod-nvidia-open-dkms"),
    ],
)
def test_the_branch_and_the_modules_fit_the_cards(machine, place, version, package):
    recipe = recipe_for("nvidia", DriverSettings(), replace(NOBLE, **machine), None)
    assert recipe.url.endswith(f"/repos/{place}") and recipe.key_url.startswith("https://")
    assert recipe.version == version and package in recipe.pinned
    assert "nvidia-fabricmanager" not in recipe.pinned


@pytest.mark.parametrize(
    ("machine", "settings"),
    [
        ({"nvidia": [V100]}, DriverSettings("595")),
        ({"nvidia": [V100], "release": "26.04"}, DriverSettings()),
        ({"nvidia": [V100]}, DriverSettings(modules="open")),
        ({"nvidia": [B200]}, DriverSettings(modules="proprietary")),
        ({}, DriverSettings("615", modules="proprietary")),
        ({"nvidia": [V100, B200]}, DriverSettings()),
        ({"family": "arch"}, DriverSettings()),
        ({"kernel": None}, DriverSettings()),
    ],
)
def test_a_driver_that_could_not_work_is_refused(machine, settings):
    assert (
        code_of(lambda: recipe_for("nvidia", settings, replace(NOBLE, **machine), None))
        == "driver-unsupported"
    )


def test_nvlink_5_gets_its_subnet_manager_too():
    recipe = recipe_for("nvidia", DriverSettings(), replace(NOBLE, nvidia=[B200], fabric="bridges"), None)
    assert "nvidia-fabricmanager" in recipe.pinned and "nvlsm" in recipe.support


@pytest.mark.parametrize(
    ("asked", "wanted"), [(None, "590.48.01"), ("590", "590.48.01"), ("580", "580"), ("590.4", "590.4")]
)
def test_a_pinned_version_stays_until_the_file_asks_for_another(asked, wanted):
    assert recipe_for("nvidia", DriverSettings(asked), NOBLE, "590.48.01").version == wanted


@pytest.mark.parametrize(
    ("family", "release", "version", "place"),
    [
        ("debian", "13", None, "31.60/ubuntu noble main"),
        ("rhel", "9.7", None, "31.60/el/9/main/x86_64 "),
        ("rhel", "9.7", "30.30", "30.30/el/9.7/main/x86_64 "),
    ],
)
def test_amd_has_a_repository_for_each_release(family, release, version, place):
    recipe = recipe_for("amd", DriverSettings(version), replace(NOBLE, family=family, release=release), None)
    assert f"{recipe.url} {recipe.suite}" == f"https://repo.radeon.com/amdgpu/{place}"


def test_a_host_gets_drivers_for_its_cards_and_a_builder_those_that_are_named():
    bare = replace(NOBLE, nvidia=[])
    assert vendors_for({}, NOBLE, baking=False) == ["nvidia"]
    assert (
        vendors_for({"amd": DriverSettings()}, NOBLE, baking=False)
        == vendors_for({}, bare, baking=False)
        == []
    )
    assert vendors_for({"amd": DriverSettings()}, bare, baking=True) == ["amd"]
    assert code_of(lambda: vendors_for({}, bare, baking=True)) == "missing-key"


VERSIONS = st.sets(st.sampled_from(["580.9.01", "580.65.06", "580.105.08", "590.48.01"]))


@given(st.lists(VERSIONS, min_size=3, max_size=3))
def test_driver_and_fabric_manager_get_the_newest_version_of_the_branch_that_all_have(sets):
    recipe = recipe_for("nvidia", DriverSettings(fabric_manager=True), NOBLE, None)
    offers = {name: [f"3:{one}-1" for one in own] for name, own in zip(recipe.pinned, sets, strict=True)}
    newest = max((one for one in set.intersection(*sets) if one < "590"), key=version_key, default=None)
    assert choose(recipe, offers, {}) == (newest and (newest, dict.fromkeys(recipe.pinned, f"3:{newest}-1")))


def test_apt_may_remove_an_old_driver_and_nothing_else():
    def apt(removed):
        def run(command):
            ran.append(command)
            return 0, [f"Remv {name} [1]" for name in removed]

        return AptRepository(recipe_for("nvidia", DriverSettings(), NOBLE, None), run)

    ran = []
    assert code_of(lambda: apt(["libnvidia-gl-570", "slurmd"]).install({}, [])) == "packages-failed"
    apt(["libnvidia-gl-570"]).install({}, [])
    assert ["--simulate" in command for command in ran] == [True, True, False]


@pytest.mark.parametrize(
    ("variables", "loads"),
    [
        ({}, True),
        ({"SecureBoot-8be4": b"\6\0\0\0\0"}, True),
        ({"SecureBoot-8be4": b"\6\0\0\0\1", "MokListRT-605d": b"another certificate"}, False),
        ({"SecureBoot-8be4": b"\6\0\0\0\1", "MokListRT-605d": b"before our certificate after"}, True),
        ({"SecureBoot-8be4": b"\6\0\0\0\1", "MokSBStateRT-605d": b"\6\0\0\0\1"}, True),
    ],
)
def test_secure_boot_passes_only_where_the_signing_key_is_trusted(tmp_path, variables, loads):
    put(tmp_path / "sys/firmware/efi/efivars", variables)
    put(tmp_path, {"var/lib/shim-signed/mok/MOK.der": b"our certificate"})
    if loads:
        assert require_loadable(NOBLE, tmp_path) is None
    else:
        assert code_of(lambda: require_loadable(NOBLE, tmp_path)) == "secure-boot"


def load(folder, drivers):
    put(folder, {"key.asc": KEY, "fdl.cluster.yml": json.dumps({"deploy": {"drivers": drivers}})})
    return load_cluster(folder / "fdl.cluster.yml").drivers


def test_the_setting_is_off_unless_given_and_carries_the_keys_text(tmp_path):
    assert load(tmp_path, False) is None
    assert vars(load(tmp_path, True)) == {"reboot": False, "vendors": {}}
    loaded = load(tmp_path, {"reboot": True, "nvidia": {"version": 580, "key": "key.asc"}})
    assert vars(loaded) == {"reboot": True, "vendors": {"nvidia": {"version": "580", "key": KEY}}}


@pytest.mark.parametrize(
    ("nvidia", "code"),
    [
        ({"version": 570}, "bad-value"),
        ({"mirror": "https://mirror.invalid/cuda"}, "missing-key"),
        ({"mirror": "https://me:secret@mirror.invalid", "key": "key.asc"}, "bad-value"),
        ({"mirror": "https://mirror.invalid/ [trusted=yes]", "key": "key.asc"}, "bad-value"),
        ({"key": "fdl.cluster.yml"}, "file-unreadable"),
        ({"key": "absent.asc"}, "file-unreadable"),
    ],
)
def test_a_bad_setting_is_refused(tmp_path, nvidia, code):
    assert code_of(lambda: load(tmp_path, {"nvidia": nvidia})) == code
