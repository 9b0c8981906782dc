"""/v1/embeddings: its request, the inputs' tokens, and the answer."""

from __future__ import annotations

import asyncio
import base64
import contextlib
from array import array
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from flodl_modules.module_utils.base.findings import Refusal

from ..metrics import RequestMeter
from ..scheduling.embedding import EmbeddingRequest, Vector
from ..scheduling.scheduler import Scheduler
from ..text.codec import TextCodec
from .objects import Object, refused
from .requests import WrongParameter, as_prompts, wrong_value

MAX_INPUTS = 2048
MAX_TOKENS = 300_000  # of all inputs together, unless the context is longer
_PIECE = 16_384  # numbers that are written before other requests get a turn


class EmbeddingsRequest(Object):
    harmless = frozenset({"user", "priority", "request_id"})
    neutral: ClassVar = {
        "stream": (False,),
        # Those of other servers
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
        **dict.fromkeys(("truncate", "truncation"), (False,)),
        **refused("truncate_prompt_tokens messages normalize use_activation input_type task instruction"),
    }
    instead: ClassVar = {
        **dict.fromkeys(("truncate", "truncation", "truncate_prompt_tokens"), "Split long inputs yourself."),
        **dict.fromkeys(("input_type", "task", "instruction"), "Use prompt_name, or put it before the text."),
    }
    model: str | None = None
    input: Annotated[list[Any], BeforeValidator(lambda value: as_prompts(value, MAX_INPUTS))]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None


class EmbeddingsReply:
    framing = grammar = None
    prompt = ()
    cache_salt = ""

    def __init__(self, params: EmbeddingsRequest, codec: TextCodec, model: str) -> None:
        assert codec.embedding
        self._model, self._is_base64 = model, params.encoding_format == "base64"
        self._normalizes, self._width = codec.embedding.normalizes, codec.dimensions
        self._dimensions = params.dimensions or codec.dimensions
        if self._dimensions > codec.dimensions:
            raise wrong_value("dimensions", f"the model's vectors have {codec.dimensions} numbers")
        prefix = _prefix(params, codec)
        unpooled = 0 if codec.embedding.pools_prompt else _prefix_length(prefix, codec)
        self._request = EmbeddingRequest(list(_inputs(params.input, prefix, unpooled, codec)), unpooled)

    async def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Response, None]:
        """The whole answer is known before it starts, but may be too large to write at once."""
        request = self._request
        try:
            await scheduler.embed(request)
        finally:
            meter.read(count := sum(map(len, request.inputs[: len(request.vectors)])))
        yield StreamingResponse(self._body(request.vectors, count), media_type="application/json")

    async def _body(self, vectors: Sequence[Vector], count: int) -> AsyncGenerator[bytes, None]:
        usage, size = {"prompt_tokens": count, "total_tokens": count}, max(1, _PIECE // self._dimensions)
        start = to_json({"object": "list", "model": self._model, "usage": usage})[:-1] + b',"data":['
        for first in range(0, len(vectors), size):
            items = [
                {"object": "embedding", "index": index, "embedding": self._written(vector)}
                for index, vector in enumerate(vectors[first : first + size], first)
            ]
            end = b"]}" if first + size >= len(vectors) else b""
            yield (b"," if first else start) + to_json(items)[1:-1] + end
            await asyncio.sleep(0)

    def _written(self, vector: Vector) -> str | list[float]:
        if self._normalizes:  # before the model's own truncate_dim, as in sentence-transformers
            vector = vector[: self._dimensions] if self._dimensions < self._width else vector
            vector = vector / max(float(np.linalg.norm(vector.astype(np.float64))), 1e-12)
        vector = vector[: self._dimensions].astype("<f4")
        return base64.b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()


def _prefix(params: EmbeddingsRequest, codec: TextCodec) -> str:
    """What goes before each text."""
    assert codec.embedding
    prompts, name = dict(codec.embedding.prompts), params.prompt_name
    if name is not None and name not in prompts:
        raise wrong_value("prompt_name", f"the model has {', '.join(map(repr, prompts))}")
    if isinstance(params.input[0], str):
        name = codec.embedding.default_prompt if name is None else name
    elif name is not None:
        raise wrong_value("prompt_name", "token ids are taken as they are")
    return "" if name is None else prompts[name]


def _prefix_length(prefix: str, codec: TextCodec) -> int:
    """Its tokens, with a special one before them and without one after."""
    ids = codec.tokenizer.encode(prefix) if prefix else []
    return len(ids) - any(token in codec.tokenizer.all_special_ids for token in ids[-1:])


def _inputs(given: list[Any], prefix: str, unpooled: int, codec: TextCodec) -> Iterator[array[int]]:
    total, most = 0, max(MAX_TOKENS, codec.context)
    for index, one in enumerate(given):
        with _naming(f"input[{index}]" if given[1:] else "input") as name:
            ids = one and (codec.encode(prefix + one) if isinstance(one, str) else codec.checked(one))
        if len(ids) <= unpooled:
            raise wrong_value(name, "it is empty")
        if (total := total + len(ids)) > most:
            raise wrong_value("input", f"it has over {most:,} tokens in all")
        yield array("i", ids)


@contextlib.contextmanager
def _naming(param: str) -> Iterator[str]:
    try:
        yield param
    except Refusal as refusal:
        finding = refusal.findings[0]
        raise WrongParameter(param, replace(finding, cause=f"{param}: {finding.cause}")) from None
