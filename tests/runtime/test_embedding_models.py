"""Embedding models on stages in this process: their vectors, memory and steps, and what is refused."""

import collections
import json
import random
import subprocess
import sys
import sysconfig
from array import array
from pathlib import Path

import numpy as np
import pytest

from flodl_deploy.supply.models.folder import weights_in
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_runtime.protocol import Run, Step
from flodl_runtime.serving.scheduling.batcher import Limits
from flodl_runtime.serving.scheduling.embedding import MAX_RUNS, EmbeddingBatcher, EmbeddingRequest
from flodl_runtime.stage.generic.trial import _Usage

from .embedders import TEXTS, TYPES, Embedder, make_embedder, mean_vectors, minilm, write_modules
from .generic import opened
from .rig import ROOT, code_of

pytestmark = pytest.mark.slow
RECORDED = Path(__file__).with_name("recorded") / "embeddings.json"
PROMPTS = {"prompts": {"query": "Query: ", "passage": "a passage "}, "default_prompt_name": "passage"}
EVERY_POOLING = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
# The type, its files, and the request's parameters.
RECIPES = {
    "a decoder with a named prompt": (
        "qwen3",
        {"pooling": {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, **PROMPTS},
        {"prompt_name": "query", "dimensions": 20},
    ),
    "every pooling without the default prompt": (
        "bert",
        {"modules": ["Transformer", "Pooling"], **PROMPTS}
        | {"pooling": {"pooling_mode": EVERY_POOLING, "include_prompt": False}},
        {},
    ),
    "old flags, lower case and a saved length": (
        "xlm-roberta",
        {"pooling": {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, "truncate_dim": 40}
        | {"transformer": {"do_lower_case": True}},
        {},
    ),
}
JUDGE = """
import json, sys
from sentence_transformers import SentenceTransformer
def vectors(folder, texts, params):
    size = params.pop("dimensions", None)
    model = SentenceTransformer(folder, device="cpu")
    return model.encode(texts, truncate_dim=size, normalize_embeddings=bool(size), **params).tolist()
json.dump({name: vectors(*case) for name, case in json.load(sys.stdin).items()}, sys.stdout)
"""


def close(ours, theirs):
    return ours.shape == np.shape(theirs) and np.allclose(ours, theirs, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_gives_the_vectors_of_transformers_with_a_stage_for_each_layer(tmp_path, kind):
    embedder = Embedder(make_embedder(tmp_path / "model", kind))
    texts = [*TEXTS, "a" * (embedder.codec.context - 2)]
    assert close(embedder.vectors(texts), mean_vectors(tmp_path / "model", texts))
    assert len(embedder.stages) == (1 if kind == "albert" else 3)
    assert embedder.codec.context == (
        198 if kind in ("camembert", "mpnet", "roberta", "xlm-roberta") else 200
    )
    assert f"`{kind}`" in (ROOT / "docs/embeddings.md").read_text()


@pytest.mark.parametrize("name", RECIPES)
def test_poolings_and_prompts_give_what_sentence_transformers_gave(tmp_path, name):
    kind, files, params = RECIPES[name]
    ours = Embedder(make_embedder(tmp_path / "model", kind, **files)).vectors(TEXTS, **params)
    assert close(ours[:, ::7], json.loads(RECORDED.read_text())[name])


@pytest.mark.long
def test_sentence_transformers_agrees_on_every_type_and_with_the_recording(tmp_path):
    """It gets an environment on top of ours, where scikit-learn would slow each import of transformers."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    python, install = tmp_path / "env/bin/python", ["-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([python, *install, "sentence-transformers==6.3.0"], check=True)
    recipes = {**RECIPES, **{kind: (kind, {}, {}) for kind in TYPES}}
    cases = {
        name: (str(make_embedder(tmp_path / name, kind, **files)), TEXTS, params)
        for name, (kind, files, params) in recipes.items()
    }
    (tmp_path / "minilm").symlink_to(minilm())
    cases["minilm"] = str(tmp_path / "minilm"), TEXTS, {}
    theirs = json.loads(subprocess.check_output([python, "-c", JUDGE], input=json.dumps(cases), text=True))
    for name, (folder, texts, params) in cases.items():
        assert close(Embedder(Path(folder)).vectors(texts, **params), theirs[name]), name
    fresh = {name: np.array(theirs[name])[:, ::7].round(6) for name in (*RECIPES, "minilm")}
    (tmp_path / RECORDED.name).write_text(json.dumps({name: one.tolist() for name, one in fresh.items()}))
    recorded = json.loads(RECORDED.read_text())
    assert all(close(one, recorded[name]) for name, one in fresh.items()), f"Take {tmp_path / RECORDED.name}"


@pytest.mark.parametrize(("precision", "least"), [("bf16", 0.999), ("int8", 0.995)])
def test_a_narrow_precision_keeps_a_trained_models_vectors(tmp_path, precision, least):
    (folder := tmp_path / "minilm").symlink_to(minilm())
    cosines = (Embedder(folder, precision).vectors(TEXTS) * mean_vectors(folder, TEXTS)).sum(1)
    print(precision, cosines)
    assert cosines.min() > least


@pytest.mark.parametrize("kind", ["bert", "mpnet", "gemma3_text", "deberta-v2"])
def test_the_longest_input_stays_within_the_planned_working_memory(tmp_path, kind):
    config = {"max_position_embeddings": 512, "sliding_window": 256}
    embedder = Embedder(make_embedder(tmp_path / "model", kind, config))
    count = embedder.codec.context
    with _Usage([]) as usage:
        embedder.run(Step(1, [Run(0, 0, count, [], 0, [])], [5] * count, []))
    assert usage.peak < embedder.arch.step_bytes(count, 1)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"modules": ["Transformer", "Pooling", "Dense", "Normalize"]}, "models.Dense"),
        ({"modules": ["Transformer", "Pooling", "Normalize", "Normalize"]}, "in place 4"),
        ({"modules": ["StaticEmbedding"]}, "StaticEmbedding"),
        ({"modules": ["Transformer"]}, "no Pooling"),
        ({"pooling": {"pooling_mode": "median"}}, "pooling_mode"),
        ({"pooling": {"pooling_mode_attention": True}}, "pooling_mode_attention"),
        ({"transformer": {"max_seq_length": "long"}}, "max_seq_length"),
        ({"transformer": {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({"transformer": {"modality_config": {"message": {}}}}, "modality_config"),
        ({"prompts": {"query": 1}}, "prompts"),
        ({"default_prompt_name": "absent"}, "default_prompt_name"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name_before_any_weight_is_read(tmp_path, files, named):
    with pytest.raises(Refusal, match=named) as caught:
        weights_in(write_modules(tmp_path, **files))
    assert code_of(caught) == "unsupported-embedding"


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"auto_map": {"AutoModel": "own.JinaBertModel"}}, "never run"),
        ({"model_type": "bart"}, "both an encoder and a decoder"),
    ],
)
def test_a_model_that_is_more_than_transformers_encoder_is_refused(tmp_path, config, why):
    file = make_embedder(tmp_path / "model", "bert") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(Refusal, match=why):
        opened(file.parent)


def test_a_language_model_that_was_saved_as_a_reranker_still_writes(tiny, tmp_path):
    for file in tiny.iterdir():
        (tmp_path / file.name).symlink_to(file)
    write_modules(tmp_path, ["Transformer", "LogitScore"], model_type="CrossEncoder")
    assert opened(tmp_path).model.tuned


def echoed(step):
    """Stages whose vector for an input is its first token, and not finite for a 0."""
    starts = np.cumsum([0, *(run.count for run in step.runs[:-1])])
    return np.array([step.tokens[at] or np.nan for at in starts], "<f4").tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_each_input_gets_its_own_vector_through_lost_epochs_and_requests_that_leave(seed):
    rng, limits, overflow = random.Random(seed), Limits(2, 3, 0, 100), refuse("not-finite", "", "")
    requests = [
        EmbeddingRequest([array("i", [rng.randrange(400)] * rng.choice([1, 1, 9, 150])) for _ in range(size)])
        for size in rng.choices([1, 5, 200], k=8)
    ]
    queue, flights, left = collections.deque(requests), collections.deque(), set()
    batcher = EmbeddingBatcher(limits, queue, 1, lambda: overflow)
    while queue or batcher.running:
        flights += iter(lambda: batcher.next_step(0), None)  # noqa: B023
        assert len(flights) <= 3 and len(batcher.running) <= 3
        step = flights.popleft()
        assert len(step.runs) <= MAX_RUNS and (step.count <= 100 or len(step.runs) == 1)
        batcher.take(echoed(step))
        if batcher.running and rng.random() < 0.02:
            left.add(gone := rng.choice(list(batcher.running)))
            batcher.release(gone)
        elif rng.random() < 0.05:
            queue.extendleft(reversed(batcher.running))
            batcher, flights = EmbeddingBatcher(limits, queue, 1, lambda: overflow), collections.deque()
    for request in set(requests) - left:
        firsts = [ids[0] for ids in request.inputs]
        assert request.ended and (request.refusal is overflow) == (0 in firsts)
        assert [one[0] for one in request.vectors] == firsts[: [*firsts, 0].index(0)]


def test_a_query_does_not_wait_for_a_batch_of_documents():
    documents, query = EmbeddingRequest([array("i", [1] * 60)] * 500), EmbeddingRequest([array("i", [2])])
    batcher = EmbeddingBatcher(Limits(1, 2, 0, 100), queue := collections.deque([documents]), 1, None)
    batcher.take(echoed(batcher.next_step(0)))
    queue.append(query)
    assert batcher.take(echoed(batcher.next_step(0))) == [query]
