"""Finds the model that a request names, and the copy of it that should answer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flodl_modules.module_utils.base.findings import refuse

from ..protocol import printable
from .pipelines import Pipeline, Pipelines, best_copy
from .scheduling.scheduler import Scheduler
from .text.codec import TextCodec

POLL = 0.1


class ServedModel(NamedTuple):
    name: str  # as /v1/models lists it
    codec: TextCodec
    node: str | None = None  # only the copy with this node may answer


FindModel = Callable[..., ServedModel]  # `Router.find`


class Router:
    """Looks models and their copies up in the active plan."""

    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines

    def models(self) -> list[ServedModel]:
        codecs = {name: one.codec for one in self._pipelines.all for name in one.config.served_as}
        return [ServedModel(name, codec) for name, codec in codecs.items()]

    def find(self, name: str | None, node: str | None = None, embeds: bool | None = None) -> ServedModel:
        """The model of that name, by default the first, or else the one that this node serves.

        With `embeds`, it must be an embedding model, or must not be one.
        """
        names = {
            kind: [one.name for one in self.models() if bool(one.codec.embedding) == kind]
            for kind in (False, True)
        }
        if name is None and embeds is not None:
            name = next(iter(names[embeds]), None)
        model = self._find(name, node)
        if embeds in (None, bool(model.codec.embedding)):
            return model
        cause = f"The model {model.name!r} gives {'no embeddings' if embeds else 'only embeddings'}."
        text, vectors = (" or ".join(map(repr, one)) or "no model" for one in names.values())
        fix = f"Here, text comes from {text}, and /v1/embeddings from {vectors}."
        raise refuse("wrong-task", cause, fix, permanent=True)

    def _find(self, name: str | None, node: str | None) -> ServedModel:
        """A model that has no `names` also answers to its own without the owner or folder."""
        if node is not None:
            if pipeline := self._pipelines.of_node(node):
                return ServedModel(pipeline.config.served_as[0], pipeline.codec, node)
            cause = f"No pipeline has the node {printable(node)}."
            raise refuse("model-not-served", cause, "See `fdl-deploy status`.", permanent=True)
        models = self.models()
        unnamed = {one.config.model_name for one in self._pipelines.all if not one.config.aliases}
        short = [one for one in models if one.name in unnamed and one.name.rpartition("/")[2] == name]
        if exact := [one for one in models if name in (None, one.name)]:
            return exact[0]
        if len(short) == 1:
            return short[0]
        fix = f"Ask for {' or '.join(repr(one.name) for one in models)}."
        cause = f"The model {printable(name)!r} is not served here."
        raise refuse("model-not-served", cause, fix, permanent=True)

    def copies(self, model: ServedModel) -> list[Pipeline]:
        """Empty once a deploy has replaced or removed the model."""
        return [
            one
            for one in self._pipelines.all
            if one.codec is model.codec
            and model.name in one.config.served_as
            and (model.node is None or one.config.planned(model.node))
        ]

    def emptiest(self) -> Scheduler:
        """The queue that a request counts against while it is parsed, and its model is not known."""
        return min((one.scheduler for one in self._pipelines.all), key=lambda one: one.waiting)

    def is_changing(self, model: ServedModel) -> bool:
        """Whether a request should wait, as no copy takes requests now and a deploy is seeing to one."""
        copies = self.copies(model)
        return any(one.is_changing for one in copies) and not any(one.takes_requests for one in copies)

    async def await_change(self, model: ServedModel, size: int) -> None:
        """Hold a request of so many bytes for as long as that lasts."""
        if not (copies := self.copies(model)):
            return
        with copies[0].scheduler.place(size):
            while self.is_changing(model):
                await asyncio.sleep(POLL)

    def choose(self, model: ServedModel, prompt: Sequence[int], scope: str) -> Pipeline | None:
        """The best copy. Where none serves, one that may recover, so that the request waits for it."""
        if not (copies := self.copies(model)):
            return None
        return best_copy(copies, prompt, scope) or max(copies, key=lambda one: one.cluster.recovering)
