"""A checkpoint of DeepSeek-V3's shape in FP8: whole headers, in sparse files."""

import json

from flodl_deploy.supply.models.model import Tensor, header_for
from flodl_modules.module_utils.model.tensors import raw_bytes
from tests.runtime.tiny import write_tokenizer

HIDDEN, VOCAB, LAYERS = 7168, 129280, 61
CONFIG = {
    "model_type": "deepseek_v3",  # whose defaults in transformers are this model's sizes
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "max_position_embeddings": 163840,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def _layer(index):
    matrices = {
        "self_attn.q_a_proj": (1536, HIDDEN),
        "self_attn.q_b_proj": (128 * 192, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, HIDDEN),
        "self_attn.kv_b_proj": (128 * 256, 512),
        "self_attn.o_proj": (HIDDEN, 128 * 128),
    }
    norms = {"input": HIDDEN, "post_attention": HIDDEN, "self_attn.q_a": 1536, "self_attn.kv_a": 512}
    tensors = {f"{name}_layernorm.weight": ("BF16", (size,)) for name, size in norms.items()}
    mlps = {"mlp": 18432}
    if index >= 3:
        mlps = dict.fromkeys(("mlp.shared_experts", *(f"mlp.experts.{one}" for one in range(256))), 2048)
        tensors |= {
            "mlp.gate.weight": ("BF16", (256, HIDDEN)),
            "mlp.gate.e_score_correction_bias": ("F32", (256,)),
        }
    for mlp, width in mlps.items():
        matrices |= {f"{mlp}.{name}_proj": (width, HIDDEN) for name in ("gate", "up")}
        matrices[f"{mlp}.down_proj"] = (HIDDEN, width)
    for name, shape in matrices.items():
        tensors[f"{name}.weight"] = "F8_E4M3", shape
        tensors[f"{name}.weight_scale_inv"] = "F32", tuple(-(-size // 128) for size in shape)
    return {f"model.layers.{index}.{name}": one for name, one in tensors.items()}


def write_deepseek(folder):
    """A file for each layer, with the one for multi-token prediction, and one for the rest."""
    ends = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), ("BF16", (VOCAB, HIDDEN)))
    files = {}
    for number, shapes in enumerate(
        [*map(_layer, range(LAYERS + 1)), ends | {"model.norm.weight": ("BF16", (HIDDEN,))}]
    ):
        file = f"model-{number:05}.safetensors"
        tensors = {
            name: Tensor(file, 0, raw_bytes(Tensor(file, 0, 0, *one)), *one) for name, one in shapes.items()
        }
        with (folder / file).open("wb") as stream:
            stream.truncate(stream.write(header_for(tensors)) + sum(one.stop for one in tensors.values()))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    write_tokenizer(folder)
    return folder
