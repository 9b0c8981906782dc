"""Every causal language model type of the pinned transformers, against the lists in docs/models.md."""

import re
from pathlib import Path

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.cuts import cuts_of
from flodl_runtime.stage.generic.describe import describe

from .generic import error, opened, ours, stages_of, theirs
from .rig import code_of
from .tiny_types import make_tiny_type

pytestmark = pytest.mark.slow
SPLIT, WHOLE, REFUSED, ENCODERS = "Split over nodes", "On one node only", "Refused", "Not decoder-only"
# transformers cannot build these from their type alone, or run them on tokens alone.
CONFIG_ONLY = ("blt", "gemma4_assistant", "gemma4_unified_assistant")


def documented():
    """Each type's row in the table of the docs."""
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(rf"^\| ({SPLIT}|{WHOLE}|{REFUSED}|{ENCODERS}) \|(.*)", page, re.MULTILINE)
    return {kind: row for row, text in rows for kind in re.findall("`(.+?)`", text)}


def outcome(kind, folder):
    if kind in CONFIG_ONLY or documented().get(kind) == ENCODERS:
        with pytest.raises(Refusal, match=f'"{kind}"') as caught:
            describe({"model_type": kind}, {})
        return ENCODERS if "not a decoder-only" in str(caught.value) else REFUSED
    make_tiny_type(folder, kind)
    try:
        source = opened(folder)
    except Refusal as refusal:
        assert (refusal.findings[0].code, refusal.permanent) == ("unsupported-architecture", True)
        assert f'"{kind}"' in refusal.findings[0].cause
        print(refusal)
        return REFUSED
    cuts, expected = list(cuts_of(source.model.architecture)), theirs(folder)
    for chosen in {tuple(sorted({0, cuts[len(cuts) // 2], cuts[-1]})), tuple(cuts)}:  # two stages, and all
        assert error(ours(stages_of(source, chosen)), expected) < 1e-3
    return SPLIT if cuts[2:] else WHOLE


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_type_gives_the_logits_of_transformers_or_is_refused_as_the_docs_say(tmp_path, kind):
    assert outcome(kind, tmp_path / "model") == documented().get(kind)


def test_the_docs_list_no_other_type_and_nine_in_ten_decoders_are_split():
    rows = list(documented().values())
    assert set(documented()) == set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert rows.count(SPLIT) >= 0.9 * (len(rows) - rows.count(ENCODERS))


@pytest.mark.parametrize("kind", ["llava", "mistral3", "qwen3_vl_moe"])
def test_a_multimodal_type_with_no_causal_class_runs_its_text_part(tmp_path, kind):
    assert transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    assert outcome(kind, tmp_path / "model") == SPLIT
    model = opened(tmp_path / "model").model
    sent = {name for unit in model.units.values() for name in unit}
    assert not any("vis" in name for name in sent) and any("vis" in name for name in model.tensors)


def test_a_type_that_transformers_lacks_is_refused_though_its_repository_has_code():
    with pytest.raises(Refusal, match="never run") as caught:
        describe({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {})
    assert code_of(caught) == "unsupported-architecture"
