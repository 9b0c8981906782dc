"""Which variant a host gets."""

import json

import pytest

from flodl_modules.module_utils.libtorch.judge import find_gpus
from flodl_modules.module_utils.libtorch.store import libtorch_environment

from .archive import small_archive
from .support import card, compiled, refused, snapshot


@pytest.mark.parametrize(
    ("gpus", "variant", "reason"),
    [
        ([], "cpu", "no NVIDIA or AMD GPU"),
        ([card("sm_86")], "cu128", "driver 580.65.06"),
        ([card("sm_100")], "cu128", "sm_100"),
        ([card("sm_61")], "cu126", "cu128 has no kernels for GPU 0"),  # F8
        ([card("sm_61", offered=False), card("sm_120", 1)], "cu128", "GPU 1"),
        ([card("gfx1100"), card("sm_89")], "cu128", "sm_89"),
        ([card("gfx1031", runs_as="gfx1030")], "rocm7.0", "gfx1031"),
    ],
)
def test_auto_routes_on_the_offered_cards_and_says_why(ensure, store, gpus, variant, reason):
    outcome = ensure("auto", gpus, check=True)
    assert outcome.lacks == variant and outcome.changed
    assert f"auto chose {variant}" in outcome.why and reason in outcome.why
    assert not store.parent.exists()


@pytest.mark.parametrize("wanted", [None, "cu126", "precompiled/cu126"])
def test_f7_an_installed_variant_without_kernels_for_the_card_names_the_right_one(ensure, mirror, wanted):
    small_archive(mirror.folder, "cu126")
    ensure("cu126")
    refusal = refused("libtorch-gpu-not-covered", ensure, wanted, [card("sm_120")])
    assert refusal.permanent and "cu128" in refusal.findings[0].fix


def test_f8_no_download_covers_an_old_and_a_new_card(ensure, mirror):
    refusal = refused("libtorch-gpu-not-covered", ensure, "auto", [card("sm_61"), card("sm_120", 1)])
    assert "No build covers both" in str(refusal) and 'fdl libtorch build --archs "6.1;12.0"' in str(refusal)
    assert refusal.permanent and not mirror.requests


@pytest.mark.parametrize("wanted", ["cu126", "auto"])
def test_f9_an_old_driver_is_refused_before_any_download(ensure, mirror, store, wanted):
    refusal = refused("driver-too-old", ensure, wanted, [card("sm_61", driver="470.86")])
    assert "470.86" in str(refusal) and "525.60.13" in str(refusal)
    assert refusal.permanent and not mirror.requests and not store.exists()


def test_auto_never_falls_back_to_cpu_for_a_card_that_nothing_covers(ensure):
    refusal = refused("libtorch-gpu-not-covered", ensure, "auto", [card("gfx1031")])
    assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in str(refusal)


def test_a_broken_driver_is_not_a_host_without_gpus():
    def spoof(value):
        return {"FLODL_TESTING_GPU_JSON": json.dumps(value)}

    assert find_gpus(None, spoof([]), 30) == []
    two = find_gpus([1], spoof([{"arch": "sm_61"}, {"arch": "sm_120"}]), 30)
    assert [gpu.offered for gpu in two] == [False, True]
    refused("gpu-index-missing", find_gpus, [3], spoof([{"arch": "sm_61"}]), 30)
    with pytest.raises(Exception, match="version mismatch"):
        find_gpus(None, spoof({"notes": [{"message": "version mismatch"}]}), 30)


def test_auto_finds_and_keeps_a_compiled_variant(ensure, mirror, store):
    compiled(store, "builds/sm61-sm120", "6.1 12.0")
    found = ensure("auto", [card("sm_61"), card("sm_120", 1)])
    assert (found.active.name, found.active.vendor) == ("builds/sm61-sm120", "nvidia")
    assert (store / ".active").read_text() == "builds/sm61-sm120\n"
    assert not ensure("auto", [card("sm_120")]).changed
    assert ensure("auto", [card("sm_86")], check=True).lacks == "cu128"
    assert not mirror.requests


def test_a_compiled_variant_is_verified_and_never_made(ensure, store):
    assert "fdl libtorch build" in str(refused("libtorch-missing", ensure, "builds/sm61"))
    compiled(store, "builds/sm61", "6.1")
    refused("libtorch-gpu-not-covered", ensure, "builds/sm61", [card("sm_86")])
    (store / "builds/sm61/lib/libtorch.so").write_text("no library")
    refused("libtorch-unloadable", ensure, "builds/sm61")
    assert not (store / ".active").exists()


def test_unset_only_reports(ensure, mirror, store):
    assert ensure(None).active is None and not store.exists()
    small_archive(mirror.folder)
    installed, before = ensure().active, snapshot(store)
    assert ensure(None).active == installed and snapshot(store) == before


def test_an_unknown_variant_lists_the_known(ensure):
    assert "cu126, cu128" in str(refused("libtorch-bad-setting", ensure, "cu999"))


@pytest.mark.parametrize(
    ("variant", "feature", "first"), [("cpu", "", ""), ("12.8", "cuda", ""), ("rocm7.0", "rocm", "/amd/lib:")]
)
def test_the_environment_is_flodls(ensure, mirror, variant, feature, first):
    small_archive(mirror.folder, variant.replace("12.8", "cu128"))
    active = ensure(variant).active
    assert libtorch_environment(active, {"LD_LIBRARY_PATH": ":/mine", "ROCM_PATH": "/amd"}) == {
        "LIBTORCH_PATH": str(active.folder),
        "LD_LIBRARY_PATH": f"{first}{active.folder}/lib:/mine",
        "FDL_GPU_FEATURE": feature,
    }
