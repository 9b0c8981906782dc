"""Whether a host would run the same program as another, or as a run that is under way, and what differs."""

from __future__ import annotations

from collections.abc import Mapping

from flodl_modules.module_utils.agent.job import AS_DELIVERED
from flodl_modules.module_utils.diffs import some
from flodl_modules.module_utils.findings import Refusal, refuse

from .messages import Hello
from .run import Run

Files = Mapping[str, str]


def differences(hello: Hello, files: Files, signature: str, others: Files) -> list[str]:
    """A signature covers what every host must have. Any other file must be equal where both list it.

    So one that a run wrote, which its host does not list, splits no cohort. Nor do two builds of one tree.
    """
    if not (hello.signature and signature) or (hello.signature, files) == (signature, others):
        return []
    unequal = sorted(name for name in files.keys() & others.keys() if files[name] != others[name])
    if hello.signature == signature:
        return [
            name for name in unequal if not (AS_DELIVERED in files[name] and AS_DELIVERED in others[name])
        ]
    return unequal or sorted(files.keys() ^ others.keys()) or ["a large file of the source, or its recipe"]


def departures(hello: Hello, files: Files, run: Run) -> list[str]:
    """What keeps a host that has no pin out of a run that is under way."""
    terms = run.terms
    if terms.upgraded:
        return [] if run.ranks_of(hello.host) else ["the release that it began on"]
    settings = (
        ["env, data or deploy.requirements"] if hello.signature and hello.shared not in terms.shared else []
    )
    return differences(hello, files, terms.signature, terms.files) + settings


def require_terms(hello: Hello, files: Files, run: Run) -> None:
    if found := departures(hello, files, run):
        cause = f"{hello.host} differs from run {run.number}, which keeps its version, in: {some(found)}."
        fix = "It takes part in the next run. `fdl-deploy up --force` begins that now, if an edit is pending."
        raise refuse("wrong-model", cause, fix)


def wrong_model(host: str, other: str, found: list[str]) -> Refusal:
    fix = "Give every host the same, with `fdl-deploy up`, and remove what does not belong to the program."
    return refuse("wrong-model", f"{host} differs from {other} in: {some(found)}.", fix)
