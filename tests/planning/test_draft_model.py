"""A draft model in the plan: its memory, and the ones that are refused."""

import json
from pathlib import Path

import pytest

from flodl_deploy.config import Cluster, Pipeline, load_cluster
from flodl_deploy.planning.model_checks import check_draft
from flodl_deploy.supply.models.source import Source
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.memory import weight_bytes
from tests.runtime.tiny import make_tiny_model

from .support import gpu, host, model, node, refusal, seat, told

SMALL = model(4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_last_stage_and_its_standby_have_room_for_it(device):
    nodes = [node("a", device, layers=(0, 6)), node("b", device)]
    nodes += [node("s", device, role="standby", standby_for="b:9100")]
    hosts = {name: host(16, gpus=[gpu()]) for name in "abs"}
    plain, drafting = (seat(nodes, hosts, draft=draft).layout.stages for draft in (None, SMALL))

    first, last, standby = (one.bytes - other.bytes for one, other in zip(drafting, plain, strict=True))

    assert first == 0
    assert last == standby > weight_bytes(SMALL, 0, 4, nodes[1].number_format)
    assert (drafting[1].ram == plain[1].ram) == (device == "cuda")


def test_layers_make_way_for_it_under_a_cap_and_return_once_it_is_removed():
    nodes, hosts = [node(name, precision="bf16", max_ram_gb=1.55) for name in "ab"], {"a": 8, "b": 8}
    plain = seat(nodes, hosts)
    drafting = seat(nodes, hosts, draft=SMALL, after=plain)

    assert drafting.layout.stages[1].layers[0] > plain.layout.stages[1].layers[0]
    assert all(row["memory"]["ram"]["need"] <= 1.55e9 for row in drafting.to_json()["stages"])
    assert seat(nodes, hosts, draft=SMALL, after=drafting).kept
    assert told(seat(nodes, hosts, after=drafting)) == told(plain)
    assert "remove draft_model" in refusal("model-too-large", nodes, hosts, draft=model(10)).fix


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "home"))
    main = make_tiny_model(tmp_path / "main", num_hidden_layers=1)

    def check(draft):
        pipeline = Pipeline(str(main), (), draft_model=str(draft))
        cluster = Cluster(Path(tmp_path, "fdl.cluster.yml"), pipeline=pipeline)
        try:
            check_draft(Source.open(cluster, print).model, Source.open_draft(cluster, print).model, 1024)
        except Refusal as refused:
            assert refused.permanent
            return refused.findings[0]

    return check


@pytest.mark.parametrize(
    ("config", "code"),
    [
        ({"vocab_size": 320}, None),
        ({"vocab_size": 200}, "draft-mismatch"),
        ({"max_position_embeddings": 512}, "context-too-long"),
    ],
)
def test_it_needs_every_token_and_the_whole_context(check, tmp_path, config, code):
    finding = check(make_tiny_model(tmp_path / "draft", num_hidden_layers=1, **config))
    assert (finding and finding.code) == code


def test_its_tokens_must_have_the_same_ids(check, tmp_path):
    file = make_tiny_model(tmp_path / "draft", num_hidden_layers=1) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokenizer))

    finding = check(file.parent)

    assert (finding.code, finding.cause.endswith("differ in 2.")) == ("draft-mismatch", True)


def test_a_finding_on_its_files_names_its_key(check, tmp_path):
    finding = check(tmp_path / "nowhere")
    assert (finding.code, "pipeline.draft_model" in finding.fix) == ("unknown-model", True)


def test_it_is_refused_with_speculation_off(tmp_path):
    file = tmp_path / "fdl.cluster.yml"
    nodes = [{"addr": "127.0.0.1:9100", "ckpt_dir": "models"}]
    pipeline = {"model": "lab/large", "draft_model": "lab/small", "nodes": nodes}
    file.write_text(json.dumps({"pipeline": pipeline}))
    assert load_cluster(file, None).pipeline.draft_model == "lab/small"

    file.write_text(json.dumps({"pipeline": {**pipeline, "speculation": False}}))
    with pytest.raises(Refusal, match="the draft model would not be used"):
        load_cluster(file, None)
