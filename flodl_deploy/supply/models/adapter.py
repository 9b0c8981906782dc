"""A PEFT adapter on its base model, as one `Model`. Its folder has links to the files of both.

Its `config.json` lists each tensor that the adapter changes, so no stage can take the base's weights alone
for an adapted layer.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.files import digest, locked, staged, write_json
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.keys import show
from flodl_modules.module_utils.model.logical import ADAPTER_KEY, Logical, Lora
from flodl_modules.module_utils.model.tensors import HEAD

from ...records import CACHE_LOCK_WAIT
from .model import ADAPTER, ADAPTER_CONFIG, CONFIG, Model, read_object

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
# Keys that are read here, or that only chose what was trained and how.
_KNOWN = frozenset(
    """
    peft_type task_type base_model_name_or_path revision r lora_alpha rank_pattern alpha_pattern use_rslora
    use_dora fan_in_fan_out init_lora_weights bias modules_to_save target_modules exclude_modules
    layers_to_transform layers_pattern lora_dropout inference_mode auto_mapping peft_version megatron_core
    megatron_config eva_config qalora_group_size runtime_config
    """.split()  # noqa: SIM905 - a list would take a line a word
)
_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")  # the others change the base


class Adapter:
    """The settings in a folder's adapter_config.json. Refuses those whose result we would not match."""

    def __init__(self, model: Model) -> None:
        self._model, self._values = model, read_object(model.folder / ADAPTER_CONFIG)
        handled: dict[str, tuple[Any, ...]] = {
            "peft_type": ("LORA",),
            "task_type": ("CAUSAL_LM", None),
            "init_lora_weights": _STARTS,
        }
        wrong = [key for key, values in handled.items() if self._values.get(key) not in values]
        for key in wrong or [key for key, value in self._values.items() if value and key not in _KNOWN]:
            raise self._unsupported(f"sets {key} to {show(self._values.get(key))}")

    def base(self, beside: Path) -> tuple[str, str | None]:
        """The base model's name on the hub or its folder, and its revision.

        A relative folder is looked for from the adapter's, from the one above, and from `beside`.
        """
        name, revision = self._values.get("base_model_name_or_path"), self._values.get("revision")
        if not name or not isinstance(name, str) or not isinstance(revision, str | None):
            raise self._invalid("names no base model", "Set base_model_name_or_path there.")
        if self._model.commit is None:
            for start in (self._model.folder, self._model.folder.parent, beside):
                if (start / name / CONFIG).is_file():
                    return str((start / name).resolve()), None
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII):
            fix = "Set base_model_name_or_path to its folder or its name on the hub, in a folder of your own."
            raise self._invalid(f"has the base model {show(name)}, which is not on the control node", fix)
        return name, revision

    def on(self, base: Model, folders: Path) -> Model:
        """The adapted model, whose folder is made in `folders`."""
        own = self._model
        if ADAPTER in base.files:
            raise self._unsupported(f"has the base model {base.name}, which is an adapter too")
        links = {name: base.folder / name for name in base.files} | {ADAPTER: own.folder / ADAPTER}
        links |= _small_files(base.controller_files(), own.controller_files())
        config = self._config(base)
        folder = folders / digest([config, {name: str(path) for name, path in links.items()}])
        if not folder.is_dir():
            with locked(folders / "lock", CACHE_LOCK_WAIT), staged(folder) as new:
                write_json(new / CONFIG, config)
                for name, path in links.items():
                    (new / name).parent.mkdir(exist_ok=True)
                    (new / name).symlink_to(path)
        commit = f"{own.commit or ''}+{base.commit or ''}" if own.commit or base.commit else None
        return Model(own.name, commit, folder, {**base.files, **own.files}, {**base.tensors, **own.tensors})

    def _config(self, base: Model) -> dict[str, Any]:
        """The base's, with the record that `parse_storage` reads."""
        config, names = dict(base.config), {_plain(name): name for name in base.logical}
        stored, embedding = self._model.tensors, _tied_embedding(base.config, base.logical)
        if embedding:
            names[HEAD] = HEAD

        def target(own: str) -> str:
            key = _plain(own.removeprefix(_PREFIX).replace(".base_layer.", "."))
            if not own.startswith(_PREFIX) or key not in names:
                cause = f"{self._model.name}'s {ADAPTER} has {own}, for which {base.name} has no tensor."
                fix = "Check base_model_name_or_path, or merge the adapter with peft's merge_and_unload."
                raise refuse("tensor-unexpected", cause, fix, permanent=True)
            return names[key]

        loras = []
        for match in filter(None, map(_FACTOR.fullmatch, stored)):
            name = target(f"{match[1]}.weight")
            loras.append(
                self._lora(match, name, base.logical[name if name in base.logical else str(embedding)])
            )
        factors = {part for lora in loras for part in lora.parts}
        replaced = {target(name): name for name in stored if name not in factors}
        if embedding and {embedding, HEAD} & {*replaced, *(lora.target for lora in loras)}:
            config["tie_word_embeddings"] = False
            replaced.setdefault(HEAD, embedding)
        if HEAD in replaced and "vocab_size" in config:  # training may have added tokens
            config["vocab_size"] = {**base.tensors, **stored}[replaced[HEAD]].shape[0]
        return {**config, ADAPTER_KEY: {"replaced": replaced, "loras": loras}}

    def _lora(self, match: re.Match[str], target: str, base: Logical) -> Lora:
        a, b, module = match[0], f"{match[1]}.{match[2].replace('A', 'B')}", match[1].removeprefix(_PREFIX)
        stored, rank = self._model.tensors, self._number(module, "r", "rank_pattern")
        if stored[a].shape[:1] != (rank,):
            fix = f"Use the {ADAPTER_CONFIG} that was saved with {ADAPTER}."
            raise self._invalid(f"gives {module} the rank {rank:g}, and {a} is {list(stored[a].shape)}", fix)
        if "embedding" in match[2]:
            is_transposed = True
        elif len(set(base.shape)) == 1:
            is_transposed = bool(self._values.get("fan_in_fan_out"))
        else:  # peft corrects that setting for each layer
            is_transposed = base.shape[:1] == stored[a].shape[1:]
        magnitude = f"{match[1]}.lora_magnitude_vector" if self._values.get("use_dora") else None
        if magnitude and is_transposed:
            raise self._unsupported(f"sets use_dora for {module}, which is an embedding or a Conv1D")
        alpha = self._number(module, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)
        return Lora(target, a, b, scale, is_transposed, magnitude)

    def _number(self, module: str, key: str, patterns: str) -> float:
        """A setting for one module: that of the first pattern that ends its name, else the usual."""
        try:
            special = (self._values.get(patterns) or {}).items()
            matching = (value for pattern, value in special if re.match(rf"(.*\.)?({pattern})$", module))
            value = next(matching, self._values.get(key, 8))
        except (re.error, AttributeError):
            raise self._invalid(f"has a {patterns} that cannot be read", "Mend it.") from None
        if type(value) not in (int, float) or not (0 < value < 1e30 or (value == 0 and key != "r")):
            raise self._invalid(f"has {show(value)} for {key} of {module}", "Set a positive number.")
        return float(value)

    def _invalid(self, cause: str, fix: str) -> Refusal:
        return refuse(
            "invalid-config", f"{self._model.name}'s {ADAPTER_CONFIG} {cause}.", fix, permanent=True
        )

    def _unsupported(self, cause: str) -> Refusal:
        cause = f"{self._model.name}'s {ADAPTER_CONFIG} {cause}. We serve LoRA, rsLoRA and DoRA without that."
        fix = "Merge the adapter with peft's merge_and_unload, and serve the folder that it saves."
        return refuse("unsupported-adapter", cause, fix, permanent=True)


def _plain(name: str) -> str:
    """A tensor's name without the wrappers that a checkpoint may lack, or have in another order."""
    return ".".join(word for word in name.split(".") if word not in ("model", "transformer"))


def _tied_embedding(config: Mapping[str, Any], tensors: Mapping[str, Logical]) -> str | None:
    """The name of the embedding, if that is the only table of the vocabulary, and so the head as well."""
    vocab = (config.get("text_config") or config).get("vocab_size")
    tables = [name for name, one in tensors.items() if len(one.shape) == 2 and one.shape[0] == vocab]
    named = [name for name in tables if re.search(r"embed|wte|lm_head", name)]
    return named[0] if len(named) == 1 and "lm_head" not in named[0] else None


def _small_files(base: Mapping[str, Path], own: Mapping[str, Path]) -> dict[str, Path]:
    """An adapter that was saved with a tokenizer has its own special tokens and chat template."""
    outdated = ("_map.json", "added_tokens.json", ".jinja") if "tokenizer_config.json" in own else ()
    files = {name: path for name, path in base.items() if not name.endswith(outdated)} | dict(own)
    return {name: path for name, path in files.items() if name != CONFIG}
