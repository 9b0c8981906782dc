"""Which files make up a GGUF model: the parts of a split file, and those that a tag names on the hub."""

from __future__ import annotations

import re
from collections.abc import Collection

from flodl_modules.module_utils.base.findings import refuse

_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"(^|[/_.-])mmproj|(^|[/_.-])imatrix\.gguf$|(^|/)(imatrix|mtp)[_.-][^/]*$", re.IGNORECASE
)
_MOST_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str, present: Collection[str], place: str) -> list[str]:
    """All parts of the model that this file belongs to, in order. `place` is the folder or the repository."""
    split = _PART.search(name)
    count = max(1, int(split[2])) if split else 0
    names = [_PART.sub(rf"-{part:05}-of-\2\3", name) for part in range(1, count + 1)] or [name]
    for part in names:
        if part not in present:
            cause = f"{place} has no {part}, which is one of the model's {len(names)} files."
            raise refuse("incomplete-model", cause, "Put all of them in one folder.", permanent=True)
    return names


def models_among(names: Collection[str]) -> dict[str, str]:
    """Each GGUF model's name without the number of a part, and one of its files. A whole file wins."""
    files = sorted(name for name in names if is_gguf(name) and not _NO_MODEL.search(name))
    return {_PART.sub(r"\3", name): name for name in files} | {
        name: name for name in files if not _PART.search(name)
    }


def tagged(repository: str, tag: str, present: Collection[str]) -> list[str]:
    """The files that `repository:tag` names. A tag is a quantisation such as Q4_K_M, or a file's name."""
    models = models_among(present)
    word = re.compile(rf"(^|[/_.-]){re.escape(tag)}[/.-]", re.IGNORECASE)
    named = [name for name in present if tag == name and is_gguf(name)] or [
        file for name, file in models.items() if tag in (name, name.rpartition("/")[2])
    ]
    found = named or [file for name, file in models.items() if word.search(name)]
    if len(found) == 1:
        return parts_of(found[0], present, repository)
    cause = f"{repository} has {len(found) or 'no'} GGUF models that match {tag}."
    if not models:
        raise refuse("unknown-model", cause, f"Name {repository} with no tag.", permanent=True)
    fix = f"After the colon in pipeline.model, name one of {listed(found or models.values())}."
    raise refuse("unknown-model", cause, fix, permanent=True)


def listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_MOST_LISTED]) + ", and more" * (len(names) > _MOST_LISTED)
