"""/v1/embeddings through OpenAI's client: two copies of a trained model, in a plan with a chat model."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from playwright.sync_api import expect

from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.serving.openai.embeddings import MAX_INPUTS

from .embedders import TEXTS, mean_vectors, minilm
from .generic import opened
from .rig import API_KEY, Rig, code_of, until
from .test_dashboard import browser  # noqa: F401 - a fixture
from .test_embedding_models import RECORDED, close
from .test_generic_serving import assert_within_the_estimate

pytestmark = pytest.mark.slow
DOCUMENTS = [f"Document {number} says: " + "word " * (number % 9) for number in range(150)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("embeddings") / "minilm").symlink_to(minilm())
    return opened(folder).model


@pytest.fixture(scope="module")
def rig(model, tiny, tmp_path_factory):
    """Nodes 0 and 1 are a copy with the standby 2. Node 3 is the other copy, and 4 the chat model."""
    with Rig(tmp_path_factory.mktemp("rig"), model.folder, [0, 2, 6], standbys=[1, 0, 0], context=256) as rig:
        rig.layers[3:], rig.covers[3:] = [[0, 6]] * 2, [None] * 2
        identity = {"name": "minilm", "signature": "s1", "description": model.description.to_json()}
        stages = [
            {"addr": addr, "host": f"h{at}", "precision": "f32", "device": "cpu"}
            | {"layers": rig.layers[at], "covers": rig.covers[at]}
            for at, addr in enumerate(rig.addrs)
        ]
        embedder = {"model": {**identity, "dir": str(model.folder)}}
        chat = {"model": {"name": "chat", "signature": "s2", "dir": str(tiny)}, "stages": stages[4:]}
        rig.start_controller(
            pipelines=[chat, {**embedder, "stages": stages[:3]}, {**embedder, "stages": stages[3:4]}]
        )
        rig.start_node = lambda index: rig.start_stage(index, model={**identity, "config": model.config})
        for index in range(3):
            rig.start_node(index)
        rig.state(lambda state: state["pipelines"][1]["serving"] and len(state["members"]) == 3)
        yield rig


@pytest.fixture(scope="module")
def client(rig):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{rig.port}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client


def embed(client, given, **options):
    data = client.embeddings.create(model="minilm", input=given, **options).data
    assert [one.index for one in data] == list(range(len(data)))
    return np.array([one.embedding for one in data])


def test_texts_get_the_vectors_of_sentence_transformers_in_either_encoding(client):
    vectors = embed(client, TEXTS)
    assert close(vectors[:, ::7], json.loads(RECORDED.read_text())["minilm"])
    assert close(embed(client, TEXTS, encoding_format="float"), vectors)
    assert close(embed(client, TEXTS[1]), vectors[1:2])


def test_token_ids_are_taken_as_they_are_and_counted_and_logged(rig, client):
    def tokens(text):
        return client.post("../tokenize", cast_to=object, body={"model": "minilm", "prompt": text})["tokens"]

    ids = list(map(tokens, TEXTS))
    assert close(embed(client, ids), embed(client, TEXTS))
    answer = client.post("embeddings", cast_to=object, body={"input": ids[0]})  # the first that embeds
    assert close(np.array([answer["data"][0]["embedding"]]), embed(client, TEXTS[0]))
    assert (answer["object"], answer["model"], answer["data"][0]["object"]) == ("list", "minilm", "embedding")
    assert answer["usage"] == {"prompt_tokens": 5, "total_tokens": 5}
    until(
        lambda: (
            "'/v1/embeddings' 200 key=default model=minilm prompt_tokens=5 outcome=answered"
            in rig.controller.log
        )
    )


def test_dimensions_gives_the_start_of_a_vector_at_length_one(client):
    start = embed(client, TEXTS)[:, :100]
    assert close(embed(client, TEXTS, dimensions=100), start / np.linalg.norm(start, axis=1, keepdims=True))


def test_the_longest_inputs_and_many_short_ones_pass_within_the_planned_memory(rig, client, model):
    texts = ["word " * 254, *DOCUMENTS[:70], "other " * 254]
    assert close(embed(client, texts), mean_vectors(model.folder, texts))
    assert_within_the_estimate(rig, model, "f32")


@pytest.mark.parametrize(
    ("body", "code", "param"),
    [
        ({"input": ["a", "word " * 255]}, "context_length_exceeded", "input[1]"),
        ({"input": "word " * 100_000}, "context_length_exceeded", "input"),
        ({"input": [5] * 257}, "context_length_exceeded", "input"),
        ({"input": [30522]}, "bad_request", "input"),
        ({"input": ["a", ""]}, "bad_request", "input[1]"),
        ({"input": []}, "bad_request", "input"),
        ({"input": ["a", [5]]}, "bad_request", "input"),
        ({"input": ["a"] * (MAX_INPUTS + 1)}, "bad_request", "input"),
        ({"input": ["a " * 250] * 1200}, "bad_request", "input"),
        ({"dimensions": 385}, "bad_request", "dimensions"),
        ({"encoding_format": "int8"}, "bad_request", "encoding_format"),
        ({"prompt_name": "absent"}, "bad_request", "prompt_name"),
        ({"input": [5], "prompt_name": "query"}, "bad_request", "prompt_name"),
        ({"truncate_prompt_tokens": 8}, "unsupported_parameter", "truncate_prompt_tokens"),
        ({"model": "chat"}, "wrong_task", "model"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_a_400_that_names_the_parameter(client, body, code, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.post("embeddings", cast_to=object, body={"model": "minilm", "input": "a", **body})
    assert (caught.value.code, caught.value.param) == (code, param)


def test_it_needs_a_key(client):
    with pytest.raises(openai.AuthenticationError):
        embed(client.copy(api_key="none"), "a")


def test_asking_an_embedding_model_for_text_says_which_models_do_what(rig, client):
    which = "text comes from 'chat', and /v1/embeddings from 'minilm'"
    for ask in (
        lambda: client.chat.completions.create(model="minilm", messages=[{"role": "user", "content": "a"}]),
        lambda: client.completions.create(model="minilm", prompt="a"),
        lambda: client.responses.create(model="minilm", input="a"),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask()
        assert which in caught.value.body["message"]
    with pytest.raises(Refusal, match=which) as caught:
        rig.ask(model="minilm")
    assert code_of(caught) == "wrong-task"
    assert rig.ask(node=rig.addrs[0], embed=True)["token_ids"] == [101, 7592, 102]
    assert [one["task"] for one in rig.state()["pipelines"]] == ["generate", "embed", "embed"]


def test_the_dashboards_chat_offers_only_the_model_that_writes(browser, rig):  # noqa: F811
    page = browser.new_page()
    page.goto(f"http://127.0.0.1:{rig.port}/", timeout=120_000)
    expect(page.locator("#nodes .pipeline").filter(has_text="embeddings")).to_have_count(2)
    expect(page.locator("#choice option")).to_have_text(["chat"])
    expect(page.get_by_label("Message")).to_be_visible()
    page.close()


def test_a_client_that_leaves_frees_its_place(rig, client):
    with rig.stages[1].frozen():
        with pytest.raises(openai.APITimeoutError):
            embed(client, DOCUMENTS, timeout=1)
        rig.state(lambda state: not state["pipelines"][1]["unfinished"] and not state["requests"]["running"])
    assert close(embed(client, TEXTS)[:, ::7], json.loads(RECORDED.read_text())["minilm"])


def test_a_request_goes_on_through_a_standby_and_then_through_another_copy(rig, client):
    def through_the_loss_of(stage):
        with ThreadPoolExecutor(1) as pool, stage.frozen():
            answer = pool.submit(embed, client, DOCUMENTS)
            rig.state(lambda state: state["pipelines"][1]["requests"]["running"])
            stage.kill()
            return answer.result()

    calm = embed(client, DOCUMENTS)
    assert close(through_the_loss_of(rig.stages[1]), calm)
    assert rig.state()["failovers"] == 1
    rig.start_node(3)
    rig.state(lambda state: state["pipelines"][2]["serving"])
    assert close(through_the_loss_of(rig.stages[0]), calm)
    assert rig.state()["pipelines"][2]["requests"]["steps"]
