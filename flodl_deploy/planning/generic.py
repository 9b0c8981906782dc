"""Refuses the settings that a model of the generic family cannot honour."""

from __future__ import annotations

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model.architecture import Architecture, embedding_of
from flodl_modules.module_utils.model.cuts import cuts_of, uncut_ranges
from flodl_modules.module_utils.model.description import Description

from ..config import Pipeline


def check_settings(pipeline: Pipeline, arch: Architecture, draft: Architecture | None) -> None:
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
                cause = f"{node.addr} is pinned to a range that ends or starts at layer {cut}.{sharing(arch)}"
                raise refuse(
                    "bad-layers", cause, "Give such layers to one node, or unpin them.", permanent=True
                )


def sharing(arch: Architecture) -> str:
    """A sentence on the layers that no cut may part, if there are any."""
    ranges = ", ".join("{}:{}".format(*one) for one in uncut_ranges(arch))
    return f" Layers {ranges} share state, so each such range must be on one node." if ranges else ""
