"""Quantised checkpoints against their makers' code, from the control node's units to a stage's logits."""

import contextlib
import json

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from flodl_deploy.config import Node
from flodl_deploy.supply.models.folder import open_folder
from flodl_deploy.supply.models.source import Source
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.logical import logical_tensors, parse_storage
from flodl_modules.module_utils.model.memory import weight_bytes
from flodl_modules.module_utils.model.precision import STORED, parse_precision
from flodl_modules.module_utils.model.tensors import EMBED, file_stem
from flodl_runtime.stage.engine import load_stage
from flodl_runtime.stage.formats import decode
from flodl_runtime.stage.formats.packed import Packed
from flodl_runtime.stage.formats.quantized import widened
from flodl_runtime.stage.kernels.library import SWITCH, runnable
from flodl_runtime.stage.stored import StoredTensor, index_tensors, readable_layers
from flodl_runtime.stage.weights import load_tensors

from .quantized import CASES, config_of, make_quantized, rewrite, scheme_of
from .recorded.record import digest
from .tiny import make_tiny_model

pytestmark = pytest.mark.slow
TOKENS = torch.randint(3, 259, (20,), generator=torch.Generator().manual_seed(0)).tolist()
UP = "model.layers.0.mlp.up_proj."
IN_TORCH = ("w3a16", "w8a8-asymmetric", "gptq-2", "gptq-3", "gptq-8")  # no kernel has these


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("plain"), num_hidden_layers=2)


def opened(folder):
    cache = folder.with_name("cache")
    return Source(open_folder(folder, cache, lambda text: None), None, cache, None)


def delivered(source, folder):
    """The model's units, as files."""
    folder.mkdir()
    for unit in source.model.units:
        with source.unit(unit, 0) as upload:
            (folder / unit).write_bytes(upload.read(0, upload.size))
    return sorted(folder.iterdir())


def loaded(model, precision=STORED):
    files = [model.folder / name for name in model.files]
    found = index_tensors(files, precision, storage=parse_storage(model.config))
    shapes = {name: one.shape for name, one in model.logical.items()}
    return load_tensors(found, shapes, precision, torch.device("cpu"), lambda done, total: None)


@torch.inference_mode()
def served(arch, files, precision):
    """The logits over two stages, and the first one's kernels."""
    first, last = (
        load_stage(arch, part, files, parse_precision(precision)) for part in ((0, 1), (1, arch.layers))
    )
    x = first.forward(first.embed(TOKENS), first.new_cache(32), 0)
    return last.logits(last.forward(x, last.new_cache(32), 0)), first.kernel


@torch.inference_mode()
def judged(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([TOKENS])).logits[0]


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


def values(weights):
    return {name: widened(one) for name, one in weights.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_keeps_its_values_and_its_size_and_gives_their_logits(
    plain, tmp_path, case, monkeypatch
):
    monkeypatch.setattr(decode, "_RUN", 1000)  # so that a matrix takes several
    expected = make_quantized(plain, tmp_path / "model", case)
    source = opened(tmp_path / "model")
    model, arch = source.model, source.model.architecture
    weights = loaded(model)

    for name, theirs in expected.items():
        ours = weights[name].widen()
        if isinstance(theirs, str):
            assert digest(ours) == theirs
        else:  # the makers round a code times its scale to the scale's type
            torch.testing.assert_close(ours, theirs.float(), atol=0, rtol=2**-7 * (theirs.itemsize == 2))
        assert torch.equal(weights[name].widen([5, 2]), ours[[5, 2]])
    assert expected and weights[EMBED].dtype == torch.float16
    stored = sum(one.stop - one.start for one in model.tensors.values())
    held = sum(one.nbytes for one in weights.values())
    assert held <= weight_bytes(arch, 0, 2, STORED) <= 1.15 * stored
    assert all(file_stem(unit, tensors, STORED) == unit for unit, tensors in model.units.items())

    files, logits = (
        delivered(source, tmp_path / "units"),
        judged(rewrite(plain, tmp_path / "twin", values(weights))),
    )
    assert readable_layers(arch, files, STORED) == set(model.units)
    assert readable_layers(arch, [model.folder / "model-0.safetensors"], STORED) <= {"embed", "norm", "head"}
    fast, kernel = served(arch, files, "stored")
    assert error(fast, logits) < 0.04
    assert kernel.startswith("torch") == (case in IN_TORCH or not runnable())
    monkeypatch.setenv(SWITCH, "torch")
    torch.testing.assert_close(served(arch, files, "f32")[0], logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", ["fp8-blocks", "w4a16-asymmetric"])
def test_transformers_reads_the_same_model_from_the_folder(plain, tmp_path, case):
    make_quantized(plain, tmp_path / "model", case)
    model = opened(tmp_path / "model").model
    got, _ = served(model.architecture, sorted(model.folder.glob("*.safetensors")), "stored")
    assert error(got, judged(model.folder)) < 0.04


@pytest.mark.parametrize("case", ["fp8-blocks", "gptq-act-order"])
def test_quantised_experts_run_in_the_tuned_layers(tmp_path, case):
    # Each token uses both experts, as rounding could change a choice.
    sizes = {"num_hidden_layers": 2, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    plain = make_tiny_model(tmp_path / "plain", "qwen3_moe", **sizes)
    assert any(".experts." in name for name in make_quantized(plain, tmp_path / "model", case))
    source = opened(tmp_path / "model")
    got, kernel = served(source.model.architecture, delivered(source, tmp_path / "units"), "stored")
    assert error(got, judged(rewrite(plain, tmp_path / "twin", values(loaded(source.model))))) < 0.04
    assert kernel.startswith("torch") == (not runnable())


def test_gpt_oss_experts_are_read_as_transformers_reads_them(tmp_path):
    seeded = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 40, 2, 16), dtype=torch.uint8, generator=seeded)
    scales = torch.randint(115, 130, (3, 40, 2), dtype=torch.uint8, generator=seeded)
    save_file({"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, tmp_path / "file")
    storage = parse_storage({"quantization_config": transformers.Mxfp4Config().to_dict()})
    found = index_tensors([tmp_path / "file"], STORED, storage=storage)

    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    (stack,) = load_tensors(found, {"experts.down_proj": expected.shape}, STORED, blocks.device, max).values()
    assert isinstance(stack, Packed) and stack.nbytes == blocks.nbytes + scales.nbytes
    assert torch.equal(stack.widen().view(3, 40, 64).mT, expected)


def test_each_module_gets_the_scheme_that_targets_it(plain, tmp_path):
    groups = {"a": scheme_of("w4a16"), "b": scheme_of("w8a16", ["re:.*down_proj$"])}
    config = QuantizationConfig(config_groups=groups, format="pack-quantized").model_dump()
    expected = make_quantized(
        plain, tmp_path / "m", lambda name: "w8a16" if "down" in name else "w4a16", config
    )
    weights = loaded(opened(tmp_path / "m").model)
    assert all(torch.equal(weights[name].widen().bfloat16(), one) for name, one in expected.items())


def edited(plain, folder, case, change, **config):
    """A quantised model whose tensors `change` has edited."""
    make_quantized(plain, folder / "before", case)
    tensors = {k: one for file in folder.glob("before/*.safetensors") for k, one in load_file(file).items()}
    change(tensors)
    return opened(
        rewrite(plain, folder / "after", tensors, quantization_config=config_of(case) | config)
    ).model


def test_gptq_reads_its_second_format_and_passes_over_the_biases_of_its_first(plain, tmp_path):
    def change(tensors):
        tensors[UP + "qzeros"] += 0x11111111
        tensors[UP + "bias"] = torch.zeros(128)

    second = edited(plain, tmp_path, "gptq-act-order", change, checkpoint_format="gptq_v2")
    first = opened(tmp_path / "before").model
    assert second.architecture.layers == 2
    assert torch.equal(loaded(second)[UP + "weight"].widen(), loaded(first)[UP + "weight"].widen())


def test_a_scale_that_f16_cannot_hold_is_not_rounded_to_suit_the_kernels(plain, tmp_path):
    model = edited(plain, tmp_path, "w4a16", lambda tensors: tensors[UP + "weight_scale"].mul_(2**-30))
    before = loaded(opened(tmp_path / "before").model)[UP + "weight"]
    assert torch.equal(loaded(model)[UP + "weight"].widen() * 2**30, before.widen())


@pytest.mark.parametrize(
    ("case", "precision", "rounded"),
    [
        ("fp8-blocks", "int4", True),
        ("fp8-blocks", "fp8", False),
        ("awq", "mxfp4", False),
        ("awq", "bf16", False),
    ],
)
def test_only_a_precision_of_fewer_bits_rounds_again(plain, tmp_path, case, precision, rounded):
    names, held = make_quantized(plain, tmp_path / "model", case), parse_precision(precision)
    model = opened(tmp_path / "model").model
    kept, weights = values(loaded(model)), loaded(model, held)
    if rounded:  # as if the checkpoint had those values plainly
        kept = values(loaded(opened(rewrite(plain, tmp_path / "twin", kept)).model, held))
    assert all(torch.equal(weights[name].widen(), kept[name]) for name in names)
    assert sum(one.nbytes for one in weights.values()) <= weight_bytes(model.architecture, 0, 2, held)


def test_only_an_unset_precision_follows_the_checkpoint():
    unset, named = (Node("a", 1, "a", "/m", has_precision=given) for given in (False, True))
    chosen = unset.for_checkpoint(True), unset.for_checkpoint(False), named.for_checkpoint(True)
    assert [node.precision for node in chosen] == ["stored", "bf16", "bf16"]


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"bits": 5}, "bits"),
        ("w4a16", {"format": "marlin-24"}, "marlin-24"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16", {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
    ],
)
def test_a_quantisation_that_we_do_not_read_is_refused_by_name(case, change, named):
    with pytest.raises(Refusal, match=f"config.json.*{named}"):
        parse_storage({"quantization_config": config_of(case) | change})


@pytest.mark.parametrize(
    ("case", "part"),
    [
        ("fp8-blocks", "weight_scale_inv"),
        ("gptq-act-order", "g_idx"),
        ("w4a16-asymmetric", "weight_zero_point"),
        ("nvfp4", "weight_global_scale"),
    ],
)
def test_a_missing_part_is_refused_by_name(plain, tmp_path, case, part):
    with pytest.raises(Refusal, match=f"{UP}{part} is missing"):
        assert edited(plain, tmp_path, case, lambda tensors: tensors.pop(UP + part)).architecture


def test_a_group_that_does_not_exist_is_refused(plain, tmp_path):
    with pytest.raises(Refusal, match="g_idx names a group"):
        loaded(edited(plain, tmp_path, "gptq-act-order", lambda tensors: tensors[UP + "g_idx"].add_(1)))


PARTS = "qweight qzeros scales g_idx weight weight_packed weight_scale weight_zero_point w_blocks w_scales"
CONFIGS = [*(json.loads(json.dumps(config_of(case))) for case in CASES), {"quant_method": "mxfp4"}]
JUNK = st.sampled_from([None, -1, 0, 3, True, 1.5, "x", [], [0, 1], {}, {"a": 1}, {"a": {"weights": [1]}}])
HEADERS = st.tuples(
    st.sampled_from(["I32", "U8", "I8", "F8_E4M3", "F16"]),
    st.lists(st.sampled_from([0, 1, 2, 8, 16, 64]), max_size=4).map(tuple),
)


@settings(derandomize=True)
@given(st.sampled_from(CONFIGS), st.dictionaries(st.sampled_from(PARTS.split()), HEADERS), st.data())
def test_any_config_and_headers_are_read_or_refused(config, headers, data):
    config = config | data.draw(st.dictionaries(st.sampled_from(sorted(config)), JUNK, max_size=1))
    stored = {f"m.{name}": StoredTensor(None, *header, 0) for name, header in headers.items()}
    with contextlib.suppress(Refusal):
        found = logical_tensors(stored, parse_storage({"quantization_config": config}), is_whole=False)
        assert all(set(one.parts) <= set(stored) and one.kept_bytes >= 0 for one in found.values())
