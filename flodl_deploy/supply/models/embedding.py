"""Reads how sentence-transformers makes a text's vector with a model. What we cannot honour is refused."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.embedding import POOLINGS, Embedding
from flodl_modules.module_utils.model.keys import show

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER = "sentence_*_config.json"
EMBEDDING_FILES = (MODULES, SETTINGS, _TRANSFORMER, "*_Pooling/config.json", "*_Normalize/config.json")
_ORDER = ["Transformer", "Pooling", "Normalize"]
_FLAGS = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
_OLD_POOLINGS = {f"pooling_mode_{flag}": mode for flag, mode in zip(_FLAGS.split(), POOLINGS, strict=True)}
_LAST_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}


class _File:
    """One of its JSON objects, which may be absent."""

    def __init__(self, path: Path) -> None:
        self._path, self._unread = path, read_json(path, dict) if path.is_file() else {}

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self._unread.pop(key, None)
        if value is not None and (not isinstance(value, kind) or (kind is int and value < 1)):
            raise self.wrong(key, value)
        return default if value is None else value

    def wrong(self, key: str, value: Any) -> Refusal:
        return _unsupported(self._path, f"sets {key} to {show(value)}")

    def finish(self, *harmless: str, **neutral: Any) -> None:
        """Refuse any other key that asks for something."""
        for key, value in self._unread.items():
            if value and key not in harmless and value != neutral.get(key):
                raise self.wrong(key, value)


def read_embedding(folder: Path) -> Embedding | None:
    """None for a model that sentence-transformers has not saved, or has saved for another task."""
    if not (folder / MODULES).is_file():
        return None
    settings = _File(folder / SETTINGS)
    if settings.get("model_type", str, "SentenceTransformer") != "SentenceTransformer":
        return None
    pooling, *normalize = (_File(path / "config.json") for path in _modules(folder))
    for one in normalize:
        one.finish(module_input_name="sentence_embedding", module_output_name="sentence_embedding")
    named = [folder / _TRANSFORMER.replace("*", "bert"), *sorted(folder.glob(_TRANSFORMER))]
    transformer = _File(next(filter(Path.is_file, named), named[0]))
    prompts = {"query": "", "document": "", **settings.get("prompts", dict, {})}
    embedding = Embedding(
        poolings=_poolings(pooling),
        pools_prompt=pooling.get("include_prompt", bool, True),
        normalizes=bool(normalize),
        lowers_case=transformer.get("do_lower_case", bool, False),
        prompts=tuple(sorted((name, text or "") for name, text in prompts.items())),
        default_prompt=settings.get("default_prompt_name", str),
        max_tokens=transformer.get("max_seq_length", int) or _tokenizer_limit(folder),
        max_dimensions=settings.get("truncate_dim", int),
    )
    if not all(isinstance(text, str) for _, text in embedding.prompts):
        raise settings.wrong("prompts", prompts)
    if embedding.default_prompt not in (None, *prompts):
        raise settings.wrong("default_prompt_name", embedding.default_prompt)
    modalities = transformer.get("modality_config", dict, {"text": _LAST_STATES})
    if modalities.get("text") != _LAST_STATES or "message" in modalities:  # which puts each text in a chat
        raise transformer.wrong("modality_config", modalities)
    pooling.finish("word_embedding_dimension", "embedding_dimension")
    transformer.finish(
        "unpad_inputs", transformer_task="feature-extraction", module_output_name="token_embeddings"
    )
    return embedding


def _modules(folder: Path) -> list[Path]:
    """The folders of the modules that follow the transformer."""
    file = folder / MODULES
    modules = read_json(file, list)
    paths: list[Path] = []
    for module, expected in zip(modules, [*_ORDER, *[None] * len(modules)], strict=False):
        kind, path = (module.get("type"), module.get("path")) if isinstance(module, dict) else (module, None)
        if not expected or not re.fullmatch(rf"sentence_transformers\.[\w.]+\.{expected}", str(kind)):
            raise _unsupported(file, f"has the module {show(kind)} in place {len(paths) + 1}")
        if not re.fullmatch(rf"\d+_{expected}" if paths else "", str(path)):
            raise _unsupported(file, f"has its {expected} in the folder {show(path)}")
        paths.append(folder / str(path))
    if len(paths) < 2:
        raise _unsupported(file, "has no Pooling")
    if not (paths[1] / "config.json").is_file():
        cause = f"{folder} has no {paths[1].name}/config.json."
        raise refuse("incomplete-model", cause, f"{MODULES} lists it: fetch it.", permanent=True)
    return paths[1:]


def _poolings(pooling: _File) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _OLD_POOLINGS.items() if pooling.get(flag, bool)]
    given = pooling.get("pooling_mode", str | list, flagged or "mean")
    modes = (given,) if isinstance(given, str) else tuple(given)
    if not 0 < len(modes) <= len(POOLINGS) or not all(mode in POOLINGS for mode in modes):
        raise pooling.wrong("pooling_mode", given)
    return modes


def _tokenizer_limit(folder: Path) -> int | None:
    limit = _File(folder / "tokenizer_config.json").get("model_max_length", int | float)
    return int(limit) if limit and 1 <= limit < 2**31 else None  # 1e30 stands for none


def read_json(path: Path, kind: type) -> Any:
    """The object or list in one of a model's small files."""
    try:
        value = json.loads(path.read_bytes())
        if not isinstance(value, kind):
            raise ValueError(f"it holds no JSON {'list' if kind is list else 'object'}")
    except (ValueError, RecursionError) as error:
        cause = f"{path} is damaged: {error}."
        raise refuse("damaged-checkpoint", cause, "Mend it, or download it again.", permanent=True) from None
    return value


def _unsupported(file: Path, cause: str) -> Refusal:
    fix = "Choose a model of a Transformer, a Pooling and perhaps a Normalize, as docs/embeddings.md says."
    return refuse("unsupported-embedding", f"{file} {cause}, which is not supported.", fix, permanent=True)
