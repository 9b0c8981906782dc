"""Where a file describes pipelines: its `pipeline` block, or each entry of `pipelines`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flodl_modules.module_utils.base.findings import ERROR

from .schema import Document
from .syntax import Keys, dotted


@dataclass(frozen=True)
class Block:
    """One pipeline's part of the document. Its methods are the document's, with keys that start at `at`."""

    doc: Document
    at: Keys

    @property
    def name(self) -> str:
        return dotted(self.at)

    def get(self, *keys: str | int, default: Any = None) -> Any:
        return self.doc.get(*self.at, *keys, default=default)

    def given(self, *keys: str | int) -> bool:
        return self.doc.given(*self.at, *keys)

    def broken(self, *keys: str | int) -> bool:
        return self.doc.broken(*self.at, *keys)

    def flag(self, keys: Keys, code: str, cause: str, fix: str, severity: str = ERROR) -> None:
        self.doc.flag((*self.at, *keys), code, cause, fix, severity)


def pipeline_key(doc: Document) -> str:
    """Whichever of the two top-level keys the file uses."""
    return "pipelines" if doc.given("pipelines") else "pipeline"


def blocks_of(doc: Document) -> list[Block]:
    listed = [Block(doc, ("pipelines", index)) for index in range(len(doc.get("pipelines", default=[])))]
    return listed or ([] if doc.get("pipeline") is None else [Block(doc, ("pipeline",))])
