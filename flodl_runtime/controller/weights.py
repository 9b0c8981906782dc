"""Handing the model's weights to nodes that were given none, or that take over other layers."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse

from flodl_modules.module_utils.findings import refuse
from flodl_modules.module_utils.proof import weights_key

from ..challenges import Challenges
from .config import ControllerConfig


def add_weights_route(app: FastAPI, config: ControllerConfig, challenges: Challenges) -> None:
    files = {(config.signature, file.stem): file for file in config.weights}

    @app.get("/weights/{signature}/{unit}")
    async def weights(request: Request, signature: str, unit: str) -> Response:
        proof = request.headers.get("authorization", "")
        challenges.redeem(proof, request.url.path, b"", key=weights_key(config.token))
        file = files.get((signature, unit))
        if file is None or not file.is_file():
            cause = "The controller does not hold that part of the model."
            raise refuse("no-such-weights", cause, "Set pipeline.serve_weights, and run `fdl-deploy up`.")
        return FileResponse(file, media_type="application/octet-stream")
