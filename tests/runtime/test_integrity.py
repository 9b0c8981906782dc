"""A damaged weight file is never loaded, packed or handed on, and a deploy finds it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.ledger import DamageReports, Ledger
from flodl_modules.module_utils.install.weights import (
    damage_reports,
    describe,
    ensure_checkpoint,
    ensure_units,
    find_damage,
)
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.integrity import Integrity
from flodl_runtime.stage.formats.pack import pack_file
from flodl_runtime.stage.stored import index_tensors
from flodl_runtime.stage.weights import load_tensors
from tests.damage import flip_bit

from .rig import Rig, code_of, until
from .test_packing import MATRIX, SHAPES, Node, checkpoint

pytestmark = pytest.mark.slow


def load(file, precision, integrity):
    found = index_tensors([file], parse_precision(precision), integrity.checker())
    return load_tensors(found, SHAPES, parse_precision(precision), torch.device("cpu"), lambda *_: None)


def recorded(file, **settings):
    Ledger(file.parent / "ledger.json").record(file)
    return Integrity((file.parent / "ledger.json",), DamageReports(file.parent / "reports"), **settings)


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize(("precision", "packed"), [("f32", False), ("nvfp4", False), ("mxfp4", True)])
def test_no_flipped_bit_is_loaded(tmp_path, monkeypatch, precision, packed, threaded):
    monkeypatch.setattr("flodl_runtime.stage.stored._HASHED_BLOCK", 200 if threaded else 1 << 30)
    file = checkpoint(tmp_path / "raw")
    if packed:
        pack_file(file, file := tmp_path / "packed", parse_precision(precision))
    integrity, size = recorded(file), file.stat().st_size
    for offset in (0, 7, *range(8, size, size // 20), size - 1):
        flip_bit(file, offset)
        with pytest.raises(Refusal) as caught:
            load(file, precision, integrity)
        assert code_of(caught) == "weights-damaged" and integrity.reports.has(file)
        flip_bit(file, offset)
        integrity.reports.clear(file)
    assert load(file, precision, integrity).keys() == SHAPES.keys()


def test_damage_that_makes_a_number_infinite_is_not_blamed_on_the_model(tmp_path):
    file = checkpoint(tmp_path / "raw")
    integrity = recorded(file)
    with file.open("r+b") as stream:
        stream.seek(index_tensors([file])[MATRIX].offset)
        stream.write(b"\x80\x7f")
    with pytest.raises(Refusal, match="weights-damaged"):
        load(file, "mxfp4", integrity)


def test_a_file_that_is_unrecorded_or_another_models_is_not_loaded(tmp_path):
    file = checkpoint(tmp_path / "raw")
    integrity = recorded(file, checkpoint={str(file): "0" * 64})
    for one in (file, checkpoint(tmp_path / "stray")):
        with pytest.raises(Refusal, match="no deploy has found it to be this model's"):
            load(one, "f32", integrity)


@pytest.fixture
def node(tmp_path, tiny):
    node = Node(tmp_path, tiny)
    node.layout = Layout(tmp_path / "home")
    node.find = lambda check=False, **files: find_damage(
        node.layout, node.store, "s", stall=60, check=check, **files
    )
    node.describe = lambda: describe(node.layout, node.store)
    return node


@pytest.mark.parametrize("precision", ["f32", "mxfp4"])
@pytest.mark.parametrize("older", [False, True])
def test_a_damaged_unit_is_found_and_replaced_and_the_others_stay(node, precision, older):
    node.ensure(precision, node.deliver(precision))
    stems, before = node.stems(precision), node.files()
    file = node.store.unit_file("s", stems["layer-0"])
    good = file.read_bytes()
    assert node.describe()["doubted"] == []
    if older:
        entries = json.loads(node.store.ledger_file.read_text())["files"].items()
        files = {name: {"sha256": one["sha256"], "stamp": one["stamp"]} for name, one in entries}
        node.store.ledger_file.write_text(json.dumps({"format": 1, "files": files}))
    flip_bit(file)
    doubted, ledger = node.describe()["doubted"], node.store.ledger_file.read_text()
    assert doubted == (list(stems.values()) if older else [file.stem])

    assert node.find(units=doubted, check=True) == [file.stem]
    assert node.store.ledger_file.read_text() == ledger
    assert node.find(units=doubted) == [file.stem]
    node.ensure(precision, node.deliver(precision))

    assert file.read_bytes() == good
    assert [one for one, time in before.items() if node.files()[one] != time] == [file]
    assert (node.describe()["doubted"], node.describe()["unproven"]) == ([], {"s": {}})


def test_a_file_that_a_service_has_reported_is_in_doubt_until_it_is_read(node):
    node.ensure("f32", node.deliver("f32"))
    damage_reports(node.layout).add(node.store.unit_file("s", "norm"))
    assert node.describe()["doubted"] == ["norm"]
    assert node.find(units=["norm"]) == node.describe()["doubted"] == []


def test_nothing_is_packed_from_a_damaged_unit(node):
    node.ensure("f32", node.deliver("f32"))
    flip_bit(node.store.unit_file("s", "layer-0"))
    with pytest.raises(Refusal, match="transfer-corrupt"):
        node.ensure("mxfp4", node.deliver("mxfp4"))
    assert node.work("mxfp4").missing_units() == {"node": ["layer-0"]}


def test_a_unit_that_rots_on_its_way_in_is_dropped(node):
    delivered = node.deliver("f32")
    flip_bit(node.store.incoming / delivered["embed"])
    flip_bit(node.store.incoming / delivered["norm"])
    with pytest.raises(Refusal, match="transfer-corrupt"):
        ensure_units(node.store, "s", delivered, check=False)
    node.find()
    assert [file.name for file in node.files()] == [delivered["layer-0"]]


def test_a_users_damaged_checkpoint_is_left_alone_and_used_again_once_restored(node):
    file = checkpoint(node.store.ckpt_dir / "model.safetensors")
    sha256 = sha256_file(file)
    ensure_checkpoint(node.layout, node.store, {file.name: sha256}, check=False)
    flip_bit(file)

    assert node.find(checkpoint=node.describe()["doubted"]) == node.describe()["damaged"] == [file.name]
    assert node.describe()["doubted"] == []
    flip_bit(file)
    assert node.find(checkpoint=node.describe()["doubted"]) == node.describe()["damaged"] == []
    assert node.describe()["checked"] == {file.name: sha256} == {file.name: sha256_file(file)}


def test_a_stage_takes_a_damaged_part_from_the_controller_and_never_a_damaged_copy(node, tiny, tmp_path):
    units = list(node.model.units)
    for unit in units:
        with node.source.unit(unit, 0) as upload:
            (node.store.incoming / upload.sha256).write_bytes(upload.read(0, upload.size))
        ensure_units(node.store, "s", {unit: upload.sha256}, check=False)
    served = [node.store.unit_file("s", unit) for unit in units]
    own = sorted(shutil.copytree(served[0].parent, tmp_path / "own").iterdir())
    for file in own:
        Ledger(tmp_path / "own.json").record(file)
    reports, layer = damage_reports(node.layout), node.store.unit_file("s", "layer-3")
    good = layer.read_bytes()

    def settings(files, ledger):
        integrity = {"ledgers": [str(ledger)], "checkpoint": {}, "reports": str(reports.folder)}
        return {"weights": list(map(str, files)), "integrity": integrity}

    flip_bit(layer)
    flip_bit(tmp_path / "own" / layer.name)
    with Rig(tmp_path / "rig", tiny, [0, 6]) as rig:
        rig.start_controller(**settings(served, node.store.ledger_file))
        stage = rig.start_stage(
            0, **settings(own, tmp_path / "own.json"), fetch_dir=str(tmp_path / "fetched")
        )
        until(lambda: "the controller answered" in stage.log)
        assert "layer-3 arrived with the wrong SHA-256" in stage.log and not rig.state()["serving"]
        assert node.describe()["doubted"] == node.find(units=units) == ["layer-3"]

        (node.store.incoming / node.source.known_hash("layer-3")).write_bytes(good)
        ensure_units(node.store, "s", {"layer-3": node.source.known_hash("layer-3")}, check=False)

        rig.serving()
        assert len(rig.ask()["token_ids"]) == 12
    (fetched,) = (tmp_path / "fetched").glob("*/*")
    assert fetched.name == layer.name
    assert all(tensor.equal(load_file(layer)[name]) for name, tensor in load_file(fetched).items())
