"""Handing the model's weights to nodes that were given none, or that take over other layers."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from flodl_modules.module_utils.base.digests import read_blocks
from flodl_modules.module_utils.base.findings import refuse

from ..integrity import DIGEST_HEADER, Integrity
from ..links.callers import HOST, require
from ..process import log
from .pipelines import Pipelines


def weights_routes(pipelines: Pipelines) -> APIRouter:
    router = APIRouter()

    @router.get("/weights/{signature}/{unit}")
    async def weights(request: Request, signature: str, unit: str) -> Response:
        require(request, HOST)
        configs = [one.config for one in pipelines.all if one.config.signature == signature]
        file = next((file for one in configs for file in one.weights if file.stem == unit), None)
        if file is None or not file.is_file():
            cause = "The controller does not hold that part of the model."
            raise refuse("no-such-weights", cause, "Set pipeline.serve_weights, and run `fdl-deploy up`.")
        integrity = configs[0].integrity
        sha256, size = integrity.sha256_of(file), file.stat().st_size
        if sha256 is None:
            cause = f"The controller's copy of {unit} is damaged."
            raise refuse("no-such-weights", cause, "Run `fdl-deploy up`, which sends it again.")
        return StreamingResponse(
            _checked(file, size, sha256, integrity),
            headers={"content-length": str(size), DIGEST_HEADER: sha256},
            media_type="application/octet-stream",
        )

    return router


def _checked(file: Path, size: int, sha256: str, integrity: Integrity) -> Iterator[bytes]:
    """The file's blocks. Damage is recorded before the last, as the node then rejects it and hangs up."""
    hasher = hashlib.sha256()
    for block in read_blocks(file):
        hasher.update(block)
        size -= len(block)
        if size <= 0 and hasher.hexdigest() != sha256:
            log.warning("%s", integrity.report(file, "its SHA-256 has changed"))
        yield block
