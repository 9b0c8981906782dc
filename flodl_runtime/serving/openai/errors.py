"""Refusals in the shape of OpenAI's errors."""

from __future__ import annotations

from flodl_modules.module_utils.base.findings import Finding, Refusal

from ..streaming import Event
from ..wire import status_of

# Clients act on these names.
_CODES = {
    "prompt-too-long": "context_length_exceeded",
    "wrong-api-key": "invalid_api_key",
    "model-not-served": "model_not_found",
    "queue-full": "rate_limit_exceeded",
    "unknown-route": "unknown_url",
}


class WrongParameter(Refusal):
    def __init__(self, param: str, finding: Finding) -> None:
        super().__init__([finding], permanent=True)
        self.param = param


def failure(refusal: Refusal) -> Event:
    finding, status = refusal.findings[0], status_of(refusal)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else None
    return {
        "error": {
            "message": f"{finding.cause} {finding.fix}",
            "type": kind or "invalid_request_error",
            "param": refusal.param if isinstance(refusal, WrongParameter) else None,
            "code": _CODES.get(finding.code, finding.code.replace("-", "_")),
        }
    }
