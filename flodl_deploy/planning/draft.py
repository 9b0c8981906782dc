"""Checks that a draft model can guess for the main one."""

from __future__ import annotations

from typing import Any

from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.base.findings import refuse

from ..supply.models.model import TOKENIZER, VOCABULARIES, Model, read_object


def check_draft(model: Model, draft: Model, context: int) -> None:
    """Refuse a draft model whose token ids mean something else, or that cannot read a whole context."""
    ours, theirs = _vocabulary(model), _vocabulary(draft)
    fix = f"Set pipeline.draft_model to a smaller model of the same family as {model.name}, or remove it."
    if ours != theirs:
        differing = len({token for token, _ in ours.items() ^ theirs.items()})
        cause = (
            f"The draft model {draft.name} has another tokenizer than {model.name}: their vocabularies have "
            f"{len(theirs)} and {len(ours)} tokens, and differ in {differing}."
        )
        raise refuse("draft-mismatch", cause, fix, permanent=True)
    if draft.architecture.vocab < min(len(ours), model.architecture.vocab):
        cause = (
            f"The draft model {draft.name} has a vocab_size of {draft.architecture.vocab}, "
            f"and the tokenizer has {len(ours)} tokens."
        )
        raise refuse("draft-mismatch", cause, fix, permanent=True)
    if context > (most := draft.architecture.max_positions):
        cause = f"The context is {context} tokens, and the draft model {draft.name} takes {most}."
        fix = "Lower placement.objective.context, or change or remove pipeline.draft_model."
        raise refuse("context-too-long", cause, fix, permanent=True)


def _vocabulary(model: Model) -> dict[str, Any]:
    """The id of each ordinary token. Added ones may differ within a family, which only costs some guesses."""
    path = model.folder / TOKENIZER
    if not path.is_file():  # only transformers can read the others, so they must be the same files
        files = (model.folder / name for name in VOCABULARIES)
        return {file.name: sha256_file(file) for file in files if file.is_file()}
    try:
        vocab = read_object(path)["model"]["vocab"]
        if isinstance(vocab, dict):
            return {token: int(index) for token, index in vocab.items()}
        return {token: index for index, (token, _) in enumerate(vocab)}  # Unigram's, with scores
    except (LookupError, TypeError, ValueError):
        cause = f"{path} is damaged: it has no vocabulary."
        raise refuse("damaged-checkpoint", cause, "Mend it, or download it again.", permanent=True) from None
