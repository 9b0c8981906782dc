import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.memory import stage_footprint
from flodl_modules.module_utils.model.precision import parse_precision
from tests.planning.support import node, seat

from .large import REQUESTS, Large
from .rig import Rig
from .tiny import make_tiny_model

pytestmark = pytest.mark.slow
# In each, the part named is larger than the estimate's margin.
CASES = {
    "one-large-tensor": ("bf16", 300, {"vocab_size": 200_000, "hidden_size": 256, "num_hidden_layers": 1}),
    "cache": (
        "f32",
        130,
        {"num_hidden_layers": 20, "hidden_size": 16, "head_dim": 1024, "num_key_value_heads": 4},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_stage_at_full_context_stays_under_the_estimate(tmp_path, case):
    precision, context, shape = CASES[case]
    model = make_tiny_model(tmp_path / "model", eos_token_id=None, tie_word_embeddings=True, **shape)
    arch = parse_architecture(json.loads((model / "config.json").read_text()))
    with Rig(tmp_path, model, [0, arch.layers], context=context) as rig, ThreadPoolExecutor(2) as pool:
        rig.start(precision=precision)

        answers = pool.map(lambda n: rig.ask("a" * (context - n), temperature=1.0, top_p=0.9), [2, 3])

        assert [len(answer["token_ids"]) for answer in answers] == [2, 3]
        estimate = stage_footprint(
            arch, 0, arch.layers, precision=parse_precision(precision), context=context, max_requests=2
        ).ram
        assert estimate / 2 < rig.stages[0].peak_bytes() < estimate
    (model / "model.safetensors").unlink()


@pytest.mark.parametrize("precision", ["f32", "bf16", pytest.param("mxfp4", marks=pytest.mark.long)])
def test_a_model_larger_than_every_cap_runs_over_three_nodes_under_their_caps(tmp_path, precision):
    context = 32
    large = Large.smallest(precision, context)
    nodes = [node(host, precision=precision, max_ram_gb=large.cap_gb) for host in "abc"]
    placement = seat(nodes, dict.fromkeys("abc", 100), large.arch, context=context, max_requests=REQUESTS)
    stages = placement.layout.stages
    cuts, model = [0, *(stage.layers[1] for stage in stages)], large.write(tmp_path / "model")
    with Rig(tmp_path, model, cuts, context=context) as rig, ThreadPoolExecutor(REQUESTS) as pool:
        try:
            rig.start(precision=precision)  # from the checkpoint, so that packing counts too
        finally:
            shutil.rmtree(model)

        answers = pool.map(lambda letter: rig.ask(letter * (context - 2), temperature=1.0), "ab")

        assert [answer["prompt_tokens"] + len(answer["token_ids"]) for answer in answers] == [context] * 2
        peaks = [stage.peak_bytes() for stage in rig.stages.values()]
        assert max(peaks) < large.cap_gb * 1e9 < large.weights < sum(peaks)


def test_no_setting_takes_the_cache_below_its_real_size():
    arch = Large.smallest("bf16", 32).arch
    limits = {"precision": parse_precision("bf16"), "context": 4096, "max_requests": 2}
    real, less, more = (
        stage_footprint(arch, 1, 4, kv_bytes_per_layer_token=size, **limits).ram for size in (None, 1, 1025)
    )
    assert real == less == more - 3 * 2 * 4096
