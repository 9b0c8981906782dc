"""Weights on a node's disk: packed by the real packer from the real zipapp, and read by the real loader."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from flodl_deploy.planning.manifest import SERVICES
from flodl_deploy.planning.work import Work
from flodl_deploy.supply.app import pack as pack_app
from flodl_deploy.supply.models.folder import open_folder
from flodl_deploy.supply.models.source import Source
from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.install.weights import Packer, Store, ensure_units, spare_files
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import EMBED, file_bytes, file_stem, precision_of, units
from flodl_runtime.stage.formats import pack
from flodl_runtime.stage.formats.pack import pack_file
from flodl_runtime.stage.formats.packed import Packed
from flodl_runtime.stage.stored import index_tensors, readable_layers
from flodl_runtime.stage.weights import load_tensors

from .rig import code_of
from .test_formats import packed_at_once

MATRIX = "model.layers.0.mlp.up_proj.weight"
SHAPES = {EMBED: (50, 64), MATRIX: (33, 100), "model.norm.weight": (7,)}


def checkpoint(path, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    save_file(
        {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}, path
    )
    return path


def load(path, precision, progress=lambda done, total: None):
    return load_tensors(
        index_tensors([path], parse_precision(precision)),
        SHAPES,
        parse_precision(precision),
        torch.device("cpu"),
        progress,
    )


def wide(tensor):
    return tensor.widen() if isinstance(tensor, Packed) else tensor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "name", ["f32", "f16", "mixed", "fp8", "mxfp8", "mxfp4", "nvfp4", "int8", "int4", "f7e3m3"]
)
def test_packing_on_disk_while_loading_and_at_once_agree(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(pack, "_ELEMENTS", 700)
    raw, packed, told = checkpoint(tmp_path / "raw", dtype), tmp_path / "packed", []

    pack_file(raw, packed, parse_precision(name))

    from_disk, from_raw = load(packed, name, lambda *both: told.append(both)), load(raw, name)
    for key, tensor in load_file(raw).items():
        held = precision_of(key, parse_precision(name))
        expected = (
            packed_at_once(tensor, held) if held.packs(tensor.shape) else tensor.to(from_raw[key].dtype)
        )
        assert wide(from_disk[key]).equal(wide(expected))
        assert wide(from_raw[key]).equal(wide(expected))
        assert from_disk[key].nbytes == held.tensor_bytes(tensor.shape)
    assert told[-1] == (sum(tensor.nbytes for tensor in from_disk.values()),) * 2
    assert sum(tensor.nbytes for tensor in load_file(packed).values()) < packed.stat().st_size
    assert packed.stat().st_size <= file_bytes(index_tensors([raw]), parse_precision(name))


def test_a_file_is_never_wider_than_the_checkpoint(tmp_path):
    tensors = index_tensors([checkpoint(tmp_path / "raw")])

    def stem(name):
        return file_stem("unit", tensors, parse_precision(name))

    assert {stem(name) for name in ("f32", "f16", "bf16", "mixed")} == {"unit"}
    assert stem("fp8") == stem("f8e4m3") != "unit"


@pytest.mark.parametrize("other", ["f32", "nvfp4", "f4e3m0"])
def test_a_file_packed_otherwise_is_not_loaded(tmp_path, other):
    pack_file(checkpoint(tmp_path / "raw"), tmp_path / "packed", parse_precision("mxfp4"))
    with pytest.raises(Refusal) as caught:
        load(tmp_path / "packed", other)
    assert code_of(caught) == "tensor-missing"


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [(b'format\\": 1', b'format\\": 2', "has format 2"), (b"[33, 100]", b"[33, 200]", "not a safetensors")],
)
def test_a_newer_or_damaged_file_is_refused(tmp_path, old, new, why):
    packed = tmp_path / "packed"
    pack_file(checkpoint(tmp_path / "raw"), packed, parse_precision("mxfp4"))
    packed.write_bytes(packed.read_bytes().replace(old, new))
    with pytest.raises(Refusal, match=why):
        load(packed, "mxfp4")


class Node:
    """One node's store, given the units of a model as the uploader leaves them."""

    def __init__(self, folder, model):
        self.model = open_folder(model, folder / "cache", lambda text: None)
        self.source = Source(self.model, None, folder / "cache", None)
        self.store, self.app = Store(folder, folder / "store"), folder / "app"
        self.store.incoming.mkdir(parents=True)
        self.app.write_bytes(b"".join(pack_app(SERVICES, {}).parts))

    def stems(self, precision, names=("embed", "layer-0", "norm")):
        return {name: file_stem(name, self.model.units[name], parse_precision(precision)) for name in names}

    def work(self, precision):
        node = {"port": 1, "precision": precision, "units": list(self.stems(precision).values())}
        manifest = {"nodes": {"node": node}, "model": {"signature": "s"}}
        found = {"held": self.store.held(), "ckpt_dir": "/"}
        survey = {"nodes": {"1": found}, "home": {}, "flodl_home": "/", "releases": []}
        return Work("host", manifest, survey, None, self.model)

    def deliver(self, precision):
        stems, hashes = self.stems(precision), {}
        for name in self.work(precision).missing_units().get("node", ()):
            with self.source.unit(name, 0) as upload:
                (self.store.incoming / upload.sha256).write_bytes(upload.read(0, upload.size))
                hashes[stems[name]] = upload.sha256
        return {stem: hashes.get(stem, "") for stem in self.work(precision).missing_files().get("node", ())}

    def ensure(self, precision, delivered, check=False):
        packer = Packer(Path(sys.executable), self.app, precision, 60)
        return ensure_units(self.store, "s", delivered, packer, check=check)

    def files(self):
        return {file: file.stat().st_mtime_ns for file in self.store.folder.glob("*/*")}


@pytest.fixture
def node(tmp_path, tiny):
    return Node(tmp_path, tiny)


def test_units_are_packed_once_and_the_wide_copies_go(node):
    *_, (_, _, estimate) = node.work("mxfp4").writes()
    delivered = node.deliver("mxfp4")
    before = node.files()
    raw_size = sum(file.stat().st_size for file in before)
    assert node.ensure("mxfp4", delivered, check=True)
    assert node.files() == before

    assert node.ensure("mxfp4", delivered)

    files = node.files()
    size = sum(file.stat().st_size for file in files)
    assert sorted(file.stem for file in files) == ["embed.int8-f16.v1", "layer-0.e2m1-e8m0.v1", "norm"]
    assert size < raw_size / 4
    assert size + raw_size <= estimate < 1.2 * (size + raw_size)
    assert not node.work("mxfp4").missing_files()
    assert not node.ensure("mxfp4", delivered)
    assert node.files() == files
    arch = node.model.architecture
    assert readable_layers(arch, [*files, node.app, Path("/absent")], parse_precision("f4e2m1")) == {
        "embed",
        "layer-0",
        "norm",
    }
    assert readable_layers(arch, files, parse_precision("int8")) == {"embed", "norm"}
    assert readable_layers(arch, node.model.folder.glob("*.safetensors"), parse_precision("int8")) == set(
        units(arch)
    )


def test_a_new_precision_is_packed_from_the_nodes_own_files_and_leaves_them_alone(node):
    node.ensure("f32", node.deliver("f32"))
    running = node.files()
    assert not node.work("bf16").missing_units()

    node.ensure("bf16", node.deliver("bf16"))

    assert running.items() < node.files().items()
    spare = spare_files(node.store, "s", list(node.stems("bf16").values()))
    assert [file.stem for file in spare] == ["embed", "layer-0"]
    for file in spare:
        file.unlink()
    assert node.work("f32").missing_units() == {"node": ["embed", "layer-0"]}  # nothing is packed twice over
    assert node.work("fp8").missing_units() == {"node": ["embed", "layer-0"]}


def test_weights_that_are_not_finite_are_refused_and_leave_no_file(node):
    tensors = load_file(checkpoint(node.store.incoming / "sha"))
    save_file({**tensors, MATRIX: tensors[MATRIX] / 0}, node.store.incoming / "sha")
    sha256 = sha256_file(node.store.incoming / "sha")
    (node.store.incoming / "sha").rename(node.store.incoming / sha256)
    with pytest.raises(Refusal, match=MATRIX) as caught:
        node.ensure("mxfp4", {"layer-0.packed": sha256})
    assert code_of(caught) == "weights-not-finite"
    assert [file.name for file in node.files()] == [sha256]


def test_a_packer_that_dies_is_named(node):
    packer = Packer(Path("/bin/false"), node.app, "fp8", 60)
    with pytest.raises(Refusal) as caught:
        ensure_units(node.store, "s", node.deliver("fp8"), packer, check=False)
    assert code_of(caught) == "packing-failed"
    assert "embed.e4m3-tensor.v1" in node.work("fp8").missing_files()["node"]


def test_f28_a_stage_reads_only_the_files_that_hold_its_part(node):
    arch, needed = node.model.architecture, node.model.files_of(["layer-3"])
    assert len(needed) < len(node.model.files)
    found = index_tensors([node.model.folder / name for name in needed], parse_precision("mxfp4"))
    wanted = units(arch)["layer-3"]
    assert (
        load_tensors(found, wanted, parse_precision("mxfp4"), torch.device("cpu"), lambda *_: None).keys()
        == wanted.keys()
    )
