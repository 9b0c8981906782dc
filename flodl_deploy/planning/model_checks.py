"""Refuses, from headers alone, a model that does not go with its pipeline's settings, draft or devices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model import vulkan
from flodl_modules.module_utils.model.architecture import Architecture, embedding_of
from flodl_modules.module_utils.model.cuts import cuts_of, uncut_ranges
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.logical import is_kept
from flodl_modules.module_utils.model.tensors import precision_of
from flodl_modules.module_utils.system.gpus.gpu import VULKAN

from ..config import Node, Pipeline
from ..supply.models.model import TOKENIZER, VOCABULARIES, Model, read_object


def check_settings(pipeline: Pipeline, arch: Architecture, draft: Architecture | None) -> None:
    """Refuse the settings that a model of the generic family cannot honour."""
    for name, one in ((pipeline.model, arch), (pipeline.draft_model, draft)) if draft else ():
        if embedding_of(one):
            cause = f"{name} is an embedding model, so it has no part in guessing tokens."
            raise refuse("draft-mismatch", cause, "Remove pipeline.draft_model.", permanent=True)
        if isinstance(one, Description) and not one.is_paged:
            cause = f"{name} has layers whose state cannot be taken back, as a wrong guess would need."
            raise refuse("draft-mismatch", cause, "Remove pipeline.draft_model.", permanent=True)
    if not isinstance(arch, Description):
        return
    places = ("device", "host") if arch.is_paged and not arch.embedding else ("device",)
    for node in filter(None, (*pipeline.nodes, pipeline.newcomer)):
        if node.kv_cache not in places:
            cause = (
                f"{pipeline.model} runs in transformers' layers, which cannot have kv_cache: {node.kv_cache}."
            )
            raise refuse("not-supported", cause, f"Set kv_cache to {' or '.join(places)}.", permanent=True)
        for cut in node.layers or ():
            if cut < arch.layers and cut not in cuts_of(arch):
                cause = f"{node.addr} is pinned to a range that ends or starts at layer {cut}."
                fix = "Give such layers to one node, or unpin them."
                raise refuse("bad-layers", cause + note_on_shared_state(arch), fix, permanent=True)


def note_on_shared_state(arch: Architecture) -> str:
    """A sentence on the layers that no cut may part, if there are any."""
    ranges = ", ".join("{}:{}".format(*one) for one in uncut_ranges(arch))
    return f" Layers {ranges} share state, so each such range must be on one node." if ranges else ""


def check_draft(model: Model, draft: Model, context: int) -> None:
    """Refuse a draft model whose token ids mean something else, or that cannot read a whole context."""
    ours, theirs = _vocabulary(model), _vocabulary(draft)
    fix = f"Set pipeline.draft_model to a smaller model of the same family as {model.name}, or remove it."
    if ours != theirs:
        differing = len({token for token, _ in ours.items() ^ theirs.items()})
        cause = (
            f"The draft model {draft.name} has another tokenizer than {model.name}: their vocabularies have "
            f"{len(theirs)} and {len(ours)} tokens, and differ in {differing}."
        )
        raise refuse("draft-mismatch", cause, fix, permanent=True)
    if draft.architecture.vocab < min(len(ours), model.architecture.vocab):
        cause = (
            f"The draft model {draft.name} has a vocab_size of {draft.architecture.vocab}, "
            f"and the tokenizer has {len(ours)} tokens."
        )
        raise refuse("draft-mismatch", cause, fix, permanent=True)
    if context > (most := draft.architecture.max_positions):
        cause = f"The context is {context} tokens, and the draft model {draft.name} takes {most}."
        fix = "Lower placement.objective.context, or change or remove pipeline.draft_model."
        raise refuse("context-too-long", cause, fix, permanent=True)


def _vocabulary(model: Model) -> dict[str, Any]:
    """The id of each ordinary token. Added ones may differ within a family, which only costs some guesses."""
    path = model.folder / TOKENIZER
    if not path.is_file():  # only transformers can read the others, so they must be the same files
        files = (model.folder / name for name in VOCABULARIES)
        return {file.name: sha256_file(file) for file in files if file.is_file()}
    try:
        vocab = read_object(path)["model"]["vocab"]
        if isinstance(vocab, dict):
            return {token: int(index) for token, index in vocab.items()}
        return {token: index for index, (token, _) in enumerate(vocab)}  # Unigram's, with scores
    except (LookupError, TypeError, ValueError):
        cause = f"{path} is damaged: it has no vocabulary."
        raise refuse("damaged-checkpoint", cause, "Mend it, or download it again.", permanent=True) from None


def check_formats(model: Model, nodes: Iterable[Node]) -> None:
    """Refuse a matrix that a Vulkan node would keep as stored, and for which ggml has no type."""
    for node in (node for node in nodes if VULKAN in node.devices and node.role != "draining"):
        for name, tensor in model.logical.items():
            if not is_kept(tensor.bits, precision_of(name, node.number_format)):
                continue
            if tensor.lora:
                what, fix = "a matrix with an adapter beside it", "Merge the adapter into its base model"
            elif tensor.encoding and not (
                tensor.encoding.precision and vulkan.holds(tensor.encoding.precision)
            ):
                what, fix = "its quantisation", "Use a GGUF file of the model, or its unquantised checkpoint"
            else:
                continue
            cause = (
                f"Vulkan node {node.addr} cannot hold {name} of {model.name}: ggml has no type for {what}."
            )
            raise refuse("vulkan-unfit", cause, f"{fix}, or give the node another device.", permanent=True)
