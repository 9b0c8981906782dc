"""What a clone works out at boot."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.image.boot import choose, libtorch_variant, own_name
from flodl_modules.module_utils.image.record import LIMIT, NAME, Image, Places, filled, read_inputs
from flodl_modules.module_utils.libtorch.judge import Judge, find_gpus

from .support import TOKEN
from .test_seal import KEY, fill

IMAGE = Image("lab", "torch", "op", "/nowhere", {"cpu": {}}, awaits=["token", "tunnel", "data"])
AMD = {"vendor": "amd", "arch": "gfx1100"}


@pytest.fixture
def places(tmp_path, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path / "credentials"))
    return Places("lab", tmp_path)


def test_a_file_wins_over_a_credential_and_a_purposes_key_over_the_general_one(places):
    other = KEY.replace("AAAA", "BBBB")
    fill(places.root / "credentials", {"flodl.token": "0" * 32, "flodl.key": KEY.replace("\n", "\r\n")})
    fill(places.inputs, {"token": f" {TOKEN.upper()}\n", "data_key": other, "env": "# a\n\nA=$b 'c'=d\n"})

    inputs = read_inputs(IMAGE, places, None)

    assert (inputs.token, inputs.env) == (TOKEN, {"A": "$b 'c'=d"})
    assert inputs.keys == {"tunnel": KEY.strip(), "source": KEY.strip(), "data": other.strip()}


def test_the_recipes_own_key_is_awaited_where_it_says(places):
    fill(places.inputs, {"token": TOKEN, "key": "\n"})
    with pytest.raises(Refusal, match="Waiting for the key"):
        read_inputs(IMAGE, places, places.root / "own")
    fill(places.root, {"own": KEY})
    assert read_inputs(IMAGE, places, places.root / "own").keys == {}


@pytest.mark.parametrize(
    ("name", "text"),
    [("token", TOKEN + "0"), ("key", KEY[:50]), ("name", "a b"), ("env", "A B"), ("env", "A=" + "a" * LIMIT)],
    ids=["token", "half a key", "name", "env", "long"],
)
def test_a_malformed_input_is_named_and_never_quoted(places, name, text):
    fill(places.inputs, {"token": TOKEN, "key": KEY, name: text})
    with pytest.raises(Refusal, match=f"{name}.*bad-boot-input") as refusal:
        read_inputs(IMAGE, places, None)
    assert text not in str(refusal.value)


def test_f25_a_name_lasts_as_long_as_the_machine_id_and_is_never_derived_from_it(tmp_path):
    first, twin = Places("lab", tmp_path / "a"), Places("lab", tmp_path / "b")
    for places in (first, twin):
        fill(places.root, {"etc/machine-id": "1" * 32})
    name = own_name(first, "gpu.pool")

    assert re.fullmatch("gpu-pool-[0-9a-f]{8}", name)
    assert own_name(first, "gpu.pool") == name != own_name(twin, "gpu.pool")
    fill(first.root, {"etc/machine-id": "2" * 32})
    assert own_name(first, "gpu.pool") != name


@given(st.recursive(st.none() | st.text(st.characters(min_codepoint=1)), st.lists, max_leaves=6))
def test_only_placeholders_are_filled_in(value):
    assert filled({"a": [value, f"{NAME}:1"]}, {NAME: "n"}) == {"a": [value, "n:1"]}


@pytest.mark.parametrize(
    ("cards", "baked", "chosen"),
    [
        ([{"arch": "sm_89"}], "cpu cu126 cu128 rocm7.0", "cu128"),
        ([{"arch": "sm_89"}], "cpu cu126", "cu126"),
        ([{"arch": "sm_61"}], "cu128 cu126", "cu126"),
        ([AMD], "cu128 rocm7.1 cpu", "rocm7.1"),
        ([AMD], "cpu", "cpu"),
        ([AMD], "cpu cu128", "no-baked-variant"),
        ([{"arch": "sm_61"}], "cu128 cpu", "no-baked-variant"),
        ([], "cu128", None),
    ],
)
def test_libtorch_is_chosen_among_those_baked(monkeypatch, cards, baked, chosen):
    monkeypatch.setenv("FLODL_TESTING_GPU_JSON", json.dumps(cards))
    try:
        variant = libtorch_variant(baked.split(), Judge(find_gpus(None, {}, 60), {}, 60, from_wheel=True))
    except Refusal as refusal:
        assert refusal.findings[0].code == chosen
    else:
        assert (variant and variant.name) == chosen


@pytest.mark.parametrize(
    ("cards", "baked", "chosen"),
    [
        ([{"arch": "sm_89"}], "cpu cu126 cu130 rocm7.2", "cu130"),
        ([{"arch": "sm_61"}], "cpu cu126 cu130 rocm7.2", "cu126"),
        ([AMD], "cpu cu126 cu130 rocm7.2", "rocm7.2"),
        ([], "cu130 rocm7.2 cpu", "cpu"),
        ([], "cu130", "cu130"),
        ([AMD], "cpu", "cpu"),
        ([AMD], "cpu cu130", "no-baked-variant"),
    ],
)
def test_the_torch_build_is_chosen_among_those_baked(monkeypatch, cards, baked, chosen):
    monkeypatch.setenv("FLODL_TESTING_GPU_JSON", json.dumps(cards))
    try:
        assert choose(replace(IMAGE, variants={name: {} for name in baked.split()})).variant == chosen
    except Refusal as refusal:
        assert refusal.findings[0].code == chosen
