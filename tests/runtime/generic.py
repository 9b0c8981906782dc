"""Takes a model's folder through the control node's description and units to stages, in this process."""

import itertools
import json
from dataclasses import replace

import numpy as np
import torch
import transformers

from flodl_deploy.supply.models.folder import open_folder
from flodl_deploy.supply.models.source import Source
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import stage_units
from flodl_runtime.stage.caches import passes
from flodl_runtime.stage.engine import load_stage
from flodl_runtime.stage.generic.describe import describe
from flodl_runtime.stage.layers import Span

from .tiny_types import VOCAB, auto_class, without_timm

TEXTS = torch.randint(3, VOCAB, (2, 44), generator=torch.Generator().manual_seed(0))
# For each of two requests, where its steps end: a prompt in chunks, then token by token.
STEPS = ((0, 17, 19, 40, 41, 42, 43, 44), (0, 1, 30, 31, 41, 42, 43, 44))
TABLES = np.array([[3, 0], [1, 2]], np.int32)


def opened(folder):
    """As `Source.open`, which would start a program for what `describe` does here."""
    cache = folder.with_name(folder.name + "-cache")
    model = open_folder(folder, cache, lambda text: None)
    if not model.tuned:
        record = json.loads(json.dumps(describe(model.config, model.logical, model.embedding).to_json()))
        model = replace(model, description=Description.from_json(record, model.config))
    return Source(model, None, cache, None)


def stages_of(source, cuts, precision="f32", device="cpu"):
    """Each has the files of only its own units."""
    arch, stages = source.model.architecture, []
    for layers in itertools.pairwise(cuts):
        files = [source.cache / unit for unit in stage_units(arch, *layers)]
        for file in files:
            with source.unit(file.name, 0) as upload:
                file.write_bytes(upload.read(0, upload.size))
        with torch.inference_mode():
            stages.append(load_stage(arch, layers, files, parse_precision(precision), device))
    return stages


@torch.inference_mode()
def ours(stages):
    """The logits of both texts, which share every step."""
    runners, logits = passes(stages, "device", 64, TABLES.size), []
    for ranges in zip(*map(itertools.pairwise, STEPS), strict=True):
        spans = [
            Span(table, start, stop - start) for table, (start, stop) in zip(TABLES, ranges, strict=True)
        ]
        x = stages[0].embed(
            [int(one) for text, at in zip(TEXTS, ranges, strict=True) for one in text[slice(*at)]]
        )
        for runner in runners:
            x = runner(x, spans, [1, 0])
        logits.append(stages[-1].logits(x).split([span.length for span in spans]))
    return torch.stack([torch.cat(parts) for parts in zip(*logits, strict=True)])


@torch.no_grad()
def theirs(folder):
    kind = type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    auto = auto_class(kind)
    with without_timm():
        model = auto.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
        return torch.cat([model(text[None]).logits for text in TEXTS])


def error(got, expected):
    """Of the worst position, as a share of its logits' size."""
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
