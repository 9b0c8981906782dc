"""Describes a model from its config and its tensors' headers, or refuses it.

The control node runs this as a program, with a file to read and one to write.

It runs the model's own code on stand-in weights of the real size, as no table of ours could keep up with what
each type shares between layers.
"""

from __future__ import annotations

import json
import math
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.models.auto import modeling_auto

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.architecture import CLASSES, MAX_LAYERS
from flodl_modules.module_utils.model.description import Description, Layer, Pages
from flodl_modules.module_utils.model.embedding import Embedding
from flodl_modules.module_utils.model.keys import show
from flodl_modules.module_utils.model.logical import Logical, logical_tensors, parse_storage
from flodl_modules.module_utils.model.tensors import refuse_unknown

from . import encoder, probes, skeleton
from .leftovers import dropped_weights
from .slices import Slices
from .trace import STEPS, Trace, tensors_in
from .trial import EncoderTrial, Trial
from .units import Checkpoint

CHUNK = 128  # positions in a step. Attention's working memory grows with them.
INPUTS_CHUNK = 512  # the same for an embedding model's inputs together
UNLIMITED = 1 << 20  # positions, for a model that names no limit
MAX_VOCAB = 1 << 24  # a token crosses a cut as an f32
ALLOWED_ERROR = 1e-3  # of the logits. Rounding gives about a hundredth of this.
_RUNNABLE = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_ENCODER_DECODERS = {
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
}
_ENCODERS = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *_ENCODER_DECODERS}


class _Unfit(Exception):
    """Ends a sentence on why the model is refused."""


def describe(
    config: Mapping[str, Any], tensors: Mapping[str, Logical], embedding: Embedding | None = None
) -> Description:
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _describe_encoder(config, tensors, embedding) if embedding else _describe(config, tensors)
    except Refusal:
        raise
    except _Unfit as error:
        why = str(error)
    except Exception as error:  # the model's code may raise anything
        detail = " ".join(str(error).split())[:200]
        why = f"its code in transformers fails on a stage ({type(error).__name__}: {detail})"
    cause = f"The model has model_type {show(config.get('model_type'))}, and {why}."
    fix = "Check config.json, or choose a model of a type that docs/models.md lists."
    fix += " An embedding model needs a modules.json: see docs/embeddings.md."
    raise refuse("unsupported-architecture", cause, fix, permanent=True)


def _describe(values: Mapping[str, Any], tensors: Mapping[str, Logical]) -> Description:
    kind = type(_checked_config(values))
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    for has_towers in (bool(index) for index, known in enumerate(classes) if kind in known):
        model = skeleton.build(skeleton.read_config(values), has_towers)
        stack, checkpoint = _stack_of(model), Checkpoint(model, tensors)
        if any(name in checkpoint for name, _ in model.named_parameters()):  # else it has the other's names
            break
    arch, trace, matrices = _traced(values, model, stack, checkpoint)
    kept = sum(any(one.ndim for one in tensors_in(vars(layer))) for layer in trace.cache.layers)
    if not kept:
        raise _Unfit("it keeps nothing in transformers' cache, so it cannot go on from a prompt")
    is_paged = kept == sum(len(layer.pages) for layer in arch.layer_list)
    arch = replace(arch, has_towers=has_towers, is_paged=is_paged)
    slices = Slices(model, stack, trace.outputs[:-1])
    for takes_chunks in (True, False)[: 1 if arch.is_paged else 2]:
        trial = Trial(replace(arch, takes_chunks=takes_chunks), model, slices)
        if (error := trial.error()) < ALLOWED_ERROR:
            return replace(trial.measured(), read_share=trial.read_share(matrices))
    raise _Unfit(f"a prompt that is fed in parts gives other logits than a whole one (by {error:.1%})")


def _describe_encoder(
    values: Mapping[str, Any], tensors: Mapping[str, Logical], embedding: Embedding
) -> Description:
    model = skeleton.build_encoder(_checked_config(values, embeds=True))
    stack = _stack_of(model)
    arch, trace, matrices = _traced(values, model, stack, Checkpoint(model, tensors))
    arch = replace(
        arch,
        embedding=embedding,
        vocab=model.get_input_embeddings().weight.shape[0],
        max_positions=encoder.max_tokens(model, embedding, arch.max_positions),
        chunk=INPUTS_CHUNK,
    )
    trial = EncoderTrial(arch, model, Slices(model, stack, trace.outputs[:-1]))
    if not (error := trial.error()) < ALLOWED_ERROR:
        raise _Unfit(f"its layers give other results one by one than together (by {error:.1%})")
    return replace(trial.measured(), read_share=trial.read_share(matrices))


def _traced(
    values: Mapping[str, Any], model: skeleton.Model, stack: str, checkpoint: Checkpoint
) -> tuple[Description, Trace, dict[str, probes.Probe]]:
    """What a pass on stand-in weights tells, with its trace and those weights."""
    marks, matrices = probes.fill(model)
    trace = Trace(model, stack, marks)
    cuts, count = trace.cuts(), len(trace.reads) - 1
    if count not in cuts or len(trace.logits_shape) != 3 or trace.logits_shape[-1] > MAX_VOCAB:
        raise _Unfit("its logits do not come from one head after its last layer")
    needs = _needs(trace, stack, marks)
    checkpoint.require(set().union(*needs))
    refuse_unknown(dropped_weights(model, stack, values, checkpoint))
    uses = probes.uses_of(model, matrices)
    uses = encoder.without_small_tables(model, uses) if encoder.is_encoder(model) else uses
    units, unit_names = checkpoint.units(needs, uses)
    layers = [_layer(trace, index, names, marks, stack, checkpoint) for index, names in enumerate(unit_names)]
    positions = _max_positions(model.config.get_text_config(decoder=True))
    arch = Description(
        config=values,
        has_towers=False,
        stack=stack,
        layer_list=tuple(layers),
        cuts=cuts,
        units=units,
        uses=uses,
        outer=tuple(sorted(one for one in trace.outer if isinstance(one, str) and one in checkpoint)),
        is_paged=True,
        vocab=trace.logits_shape[-1],
        max_positions=positions,
        chunk=max(2, min(CHUNK, positions // 4)),
    )
    return arch, trace, matrices


def _checked_config(values: Mapping[str, Any], *, embeds: bool = False) -> Any:
    kind, classes = values.get("model_type"), values.get("architectures") or []
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        own = "; its repository's own code is never run" * bool(values.get("auto_map"))
        raise _Unfit(f"transformers {transformers.__version__} does not know that type{own}")
    if embeds and (kind in _ENCODER_DECODERS or values.get("is_encoder_decoder")):
        raise _Unfit("that has both an encoder and a decoder")
    if not embeds and (kind in _ENCODERS or kind not in _RUNNABLE or values.get("is_encoder_decoder")):
        raise _Unfit("that is not a decoder-only language model")
    if not embeds and any("Classification" in name or "QuestionAnswering" in name for name in classes):
        raise _Unfit(f"architectures {show(classes)}, which writes no text")
    config = skeleton.read_config(values)
    auto = "AutoModel" if embeds else "AutoModelForCausalLM"
    own_class = (values.get("auto_map") or {}).get(auto, "").rpartition(".")[2]
    usual = modeling_auto.MODEL_MAPPING_NAMES.get(kind) if embeds else CLASSES.get(kind, own_class)
    if own_class and own_class != usual:  # such a model only borrows a type's name
        raise _Unfit(f"auto_map names its repository's own {own_class}, which is never run")
    if getattr(config.get_text_config(decoder=True), "num_hidden_layers", 0) > MAX_LAYERS:
        raise _Unfit(f"it has over {MAX_LAYERS} layers")
    return config


def _stack_of(model: skeleton.Model) -> str:
    """The name of the outermost list of modules in the model's decoder, or the largest of those."""
    decoder = model.get_decoder()
    decoder = model if isinstance(decoder, nn.Linear) else decoder  # a head may be so named
    inside = set(map(id, decoder.modules()))
    lists = {
        name: (-name.count("."), sum(one.numel() for one in module.parameters()))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and id(module) in inside
    }
    if not lists or model.get_output_embeddings() is None:
        raise _Unfit("it has no list of layers with a head")
    return str(max(lists, key=lists.__getitem__))


def _needs(trace: Trace, stack: str, marks: Mapping[str, object]) -> list[set[str]]:
    """The parameters and buffers of each layer: any that it read, and all its own, used or not."""
    needs = [{one for one in read if isinstance(one, str)} for read in trace.reads]
    for name in marks:
        index = name.removeprefix(stack + ".").partition(".")[0]
        if name.startswith(stack + ".") and int(index) in trace.order:
            needs[int(index)].add(name)
    needs[-2] |= needs[-1]
    return needs[:-1]


def _layer(
    trace: Trace,
    index: int,
    units: tuple[str, ...],
    marks: Mapping[str, torch.Tensor],
    stack: str,
    checkpoint: Checkpoint,
) -> Layer:
    caches = {at: one for at, one in enumerate(trace.cache.layers) if trace.writers(one)[:1] == [index]}
    pages = [
        Pages(
            at,
            tuple(one.keys.shape[1::2]),
            tuple(one.values.shape[1::2]),
            one.sliding_window if one.is_sliding and trace.has_windows else None,
        )
        for at, one in caches.items()
        if type(one) in (DynamicLayer, DynamicSlidingWindowLayer)
        and not trace.adds_caches
        and one.get_seq_length() == sum(STEPS)
        and one.keys.ndim == one.values.ndim == 4
        and one.keys.shape[::2] == one.values.shape[::2] == (1, one.keys.shape[2])
        and one.keys.dtype == one.values.dtype == torch.float32
    ]
    own = (
        one for name, one in marks.items() if name.startswith(f"{stack}.{index}.") and name not in checkpoint
    )
    buffers = sum(one.untyped_storage().nbytes() for one in own)
    return Layer(units, trace.outputs[index], tuple(caches), tuple(pages), buffers)


def _max_positions(config: Any) -> int:
    """The longest context. Past its trained length longrope turns all positions anew, unlike a cache."""
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", UNLIMITED)
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [one for one in ropes.values() if isinstance(one, dict)] or [ropes]:
        trained = rope.get("original_max_position_embeddings") or positions
        if rope.get("rope_type") == "longrope":
            return int(min(positions, trained))
        if rope.get("rope_type") == "yarn":  # Qwen's recipe leaves max_position_embeddings as it was
            positions = max(positions, math.floor(trained * (rope.get("factor") or 1)))
    return int(positions)


def main() -> None:
    source, target = map(Path, sys.argv[1:])
    question = json.loads(source.read_bytes())
    config = question["config"]
    stored = {
        name: SimpleNamespace(dtype=one[0], shape=tuple(one[1])) for name, one in question["tensors"].items()
    }
    transformers.logging.set_verbosity_error()
    try:
        tensors = logical_tensors(stored, parse_storage(config), is_whole=True)
        embedding = question["embedding"] and Embedding.from_json(question["embedding"])
        answer = {"description": describe(config, tensors, embedding).to_json()}
    except Refusal as refusal:
        answer = {"refusal": refusal.to_json()}
    target.write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
