"""The control node hands out no unit, and no small file, that differs from the hub's or the folder's."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from flodl_deploy.supply.models.hub import Hub
from tests.damage import flip_bit

from .test_models import code_of, download_all, open_source, weight_bytes

STREAMED = {"cache_gb": 0.0004}


def units_of(source):
    """Each unit's bytes, which must have the hash that the host is told."""
    found = {}
    for unit in source.model.units:
        with source.unit(unit, 1) as upload:
            found[unit] = upload.read(0, upload.size)
            assert hashlib.sha256(found[unit]).hexdigest() == upload.sha256
    return found


def first_tensor(source, unit="layer-3"):
    tensor = next(iter(source.model.units[unit].values()))
    return source.model.folder / tensor.file, tensor.start


@pytest.fixture
def folder(hub, sharded, tmp_path):
    hub.folder = shutil.copytree(sharded, tmp_path / "model")
    return hub.folder


@pytest.fixture
def true(sharded, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("FLODL_HOME", str(tmp_path / "elsewhere"))
        return units_of(open_source(sharded))


@pytest.mark.parametrize("sent_before", [False, True])
def test_a_damaged_file_in_the_cache_is_downloaded_again(hub, true, sent_before):
    source = open_source()
    download_all(source)
    if sent_before:
        units_of(source)
    file, offset = first_tensor(source)
    flip_bit(file, offset)
    hub.sent = 0

    assert units_of(open_source()) == true
    assert hub.sent == file.stat().st_size


@pytest.mark.parametrize("sent_before", [False, True])
def test_a_streamed_unit_is_checked_against_the_hubs_hash(hub, sent_before):
    source = open_source(**STREAMED)
    if sent_before:
        units_of(source)
    hub.corrupt = True

    assert code_of(lambda: units_of(source)) == "download-corrupt"
    assert weight_bytes(source.model.folder) == 0


def test_a_streamed_model_is_read_whole_only_once(hub, sharded, true):
    assert units_of(open_source(**STREAMED)) == true
    hub.sent = 0
    assert units_of(open_source(**STREAMED)) == true
    assert hub.sent < weight_bytes(sharded)


def test_a_unit_with_mixed_types_in_several_files_has_the_hash_of_its_bytes(folder):
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        save_file({k: v.to(torch.bfloat16) if v.dim() == 2 else v.clone() for k, v in tensors.items()}, file)
    source = open_source(folder)
    places = [[(at.file, at.start) for at in unit.values()] for unit in source.model.units.values()]
    assert any(one != sorted(one) for one in places)

    assert units_of(source).keys() == source.model.units.keys()


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "flodl-model.json"])
def test_a_damaged_small_file_in_the_cache_is_replaced(hub, name):
    file = open_source().model.folder / name
    good = file.read_bytes()
    flip_bit(file, max(good.rfind(digit) for digit in (b"2", b"4", b"6", b"8")))

    open_source()

    assert file.read_bytes() == good


def test_a_small_file_that_arrives_damaged_is_refused(hub, tmp_path):
    hub.corrupt = True
    assert code_of(open_source) == "download-corrupt"
    assert list(tmp_path.rglob("config.json")) == []


@pytest.mark.parametrize("pattern", ["*.safetensors", "tokenizer.json"])
def test_damage_in_the_users_folder_is_refused_and_a_new_version_is_not(folder, pattern):
    before = open_source(folder).model.signature
    file = max(folder.glob(pattern))
    flip_bit(file)

    assert [code_of(lambda: open_source(folder)) for _ in range(2)] == ["damaged-checkpoint"] * 2
    flip_bit(file)
    assert open_source(folder).model.signature == before
    flip_bit(file)
    file.touch()
    assert (open_source(folder).model.signature != before) == (file.suffix == ".safetensors")


def test_a_folder_that_rots_after_it_was_hashed_is_not_sent(folder):
    source = open_source(folder)
    flip_bit(*first_tensor(source))
    assert code_of(lambda: units_of(source)) == "damaged-checkpoint"


def test_an_unchanged_folder_is_not_read_again(folder, monkeypatch):
    open_source(folder)
    read = []
    monkeypatch.setattr(
        "flodl_deploy.supply.models.folder.sha256_file",
        lambda file: read.append(file.suffix) or hashlib.sha256(file.read_bytes()).hexdigest(),
    )
    open_source(folder)
    assert set(read) == {".json"}


def as_the_first_release_left_it(source):
    file = source.model.folder / "flodl-model.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps({k: v for k, v in record.items() if k not in ("hashes", "digest")}))


def test_an_older_cache_opens_offline_and_its_damage_is_not_adopted(hub, sharded, tmp_path):
    source = open_source()
    file, good = source.model.folder / "tokenizer.json", (sharded / "tokenizer.json").read_bytes()
    deployed = {file.name: hashlib.sha256(good).hexdigest()}

    def reopen():
        as_the_first_release_left_it(source)
        return Hub("lab/tiny", source.cache, 20).open(None, source.model.commit, deployed=deployed)

    hub.token = "withheld"
    assert reopen() == source.model
    flip_bit(file)
    assert code_of(reopen) == "model-gated"
    hub.token, deployed = None, {}
    reopen()
    assert file.read_bytes() == good


@pytest.mark.parametrize("streamed", [False, True])
def test_what_an_older_release_cut_from_damaged_bytes_is_named(hub, true, streamed):
    source = open_source()
    if not streamed:
        download_all(source)
    sent = {unit: hashlib.sha256(data).hexdigest() for unit, data in true.items()} | {"layer-3": "0" * 64}
    notes = source.cache / "units" / source.model.signature
    notes.mkdir(parents=True)
    for unit, sha256 in sent.items():
        (notes / f"{unit}.json").write_text(json.dumps({"format": 1, "sha256": sha256}))
    on_host = {**sent, "layer-2.packed": "any", "layer-3.packed": "any"}

    assert source.sent_damaged(on_host, lambda text: None) == ["layer-3", "layer-3.packed"]
