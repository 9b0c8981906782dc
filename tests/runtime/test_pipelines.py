"""Two copies of one model and a second model behind one controller. The tests run in order, on one rig."""

import contextlib
import json
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from playwright.sync_api import expect

from flodl_deploy.workloads.pipeline.view import show as print_pipeline
from flodl_modules.module_utils.base.findings import Refusal

from .rig import API_KEY, until
from .team import Team
from .test_dashboard import browser  # noqa: F401
from .tiny import make_tiny_model

pytestmark = pytest.mark.slow
ENDLESS = 8000


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`first`, `second` and `third` differ in their weights alone."""
    folder, shape = tmp_path_factory.mktemp("models"), {"eos_token_id": None, "max_position_embeddings": 8192}
    names = ("first", "second", "third")
    return [make_tiny_model(folder / name, seed=seed, **shape) for seed, name in enumerate(names)]


@pytest.fixture(scope="module")
def team(tmp_path_factory, models):
    first, second, _ = models
    with Team(tmp_path_factory.mktemp("team"), first, 3, context=8192, max_requests=4) as team:
        team.copies = [team.entry(0, first, "chat", "gpt-4o"), team.entry(1, first, "chat")]
        release = team.activate(*team.copies, team.entry(2, second))
        for index, model in enumerate((first, first, second)):
            team.start_node(index, model)
        team.all_serving(release)
        yield team


@pytest.fixture(scope="module")
def client(team):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{team.port}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client


def get(team, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{team.port}{path}", timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def complete(client, model, prompt="Hello"):
    return client.completions.create(model=model, prompt=prompt, max_tokens=12, temperature=0)


@contextlib.contextmanager
def running(team, prompt="Hello", **options):
    """A long request that has had its first token. Yields that, and the events to come."""
    with contextlib.closing(team.client.generate(prompt=prompt, max_tokens=ENDLESS, **options)) as events:
        yield next(events), events


def loads(state):
    return [one["unfinished"] for one in state["pipelines"]]


def idle(team):
    return team.state(lambda state: not any(loads(state)))


def test_each_name_reaches_its_model(team, client):
    assert [model.id for model in client.models.list()] == ["chat", "gpt-4o", "org/second"]
    answers = {name: complete(client, name) for name in ("chat", "gpt-4o", "org/second", "second")}
    texts = {name: answer.choices[0].text for name, answer in answers.items()}

    assert texts["chat"] == texts["gpt-4o"] != texts["second"] == texts["org/second"]
    assert [answer.model for answer in answers.values()] == ["chat", "gpt-4o", "org/second", "org/second"]
    assert team.ask()["token_ids"] == team.ask(node=team.addrs[1])["token_ids"]
    assert team.ask()["token_ids"] != team.ask(model="second")["token_ids"]
    with pytest.raises(openai.NotFoundError, match="'chat' or 'gpt-4o' or 'org/second'"):
        complete(client, "org/first")


def test_the_state_and_the_metrics_tell_the_copies_apart(team):
    state, metrics = idle(team), get(team, "/metrics")[1]

    copies = [(one["names"][0], one["copy"], one["stages"][0]["addr"]) for one in state["pipelines"]]
    assert copies == list(zip(("chat", "chat", "org/second"), (1, 2, 1), team.addrs, strict=True))
    assert [member["ranks"] for member in state["members"]] == [[0], [1], [2]]
    assert 'flodl_serving{copy="2",model="chat"} 1.0' in metrics
    assert [get(team, f"/health{query}")[0] for query in ("", "?model=chat", "?model=x")] == [200, 200, 404]


def test_status_shows_each_copy(team, capsys):
    print_pipeline(idle(team))
    headings = [line.partition(" (")[0] for line in capsys.readouterr().out.splitlines() if "lab is" in line]

    assert headings == [
        "lab is serving org/first as chat, gpt-4o, copy 1 of 2",
        "lab is serving org/first as chat, copy 2 of 2",
        "lab is serving org/second",
    ]


def test_the_dashboard_shows_each_copy_and_chats_with_the_chosen_model(team, browser):  # noqa: F811
    page = browser.new_page()
    page.set_default_timeout(120_000)
    page.goto(f"http://127.0.0.1:{team.port}/")

    expect(page.locator("tr.pipeline")).to_contain_text(["copy 1 of 2", "copy 2 of 2", "org/second serving"])
    expect(page.locator("#nodes tr")).to_have_count(6)
    page.get_by_label("Model").select_option("org/second")
    page.get_by_label("Message").fill("Hello")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert sent.value.post_data_json["model"] == "org/second"
    page.close()


def test_a_stage_takes_up_its_new_share_of_the_cores_and_answers_the_same(team):
    before = team.ask(model="second")["token_ids"]
    for threads in (2, 1):
        (team.folder / f"threads-{threads}").write_text(json.dumps({"threads": threads}))
        (team.folder / "link").symlink_to(f"threads-{threads}")
        (team.folder / "link").replace(team.folder / "plan-2")
        until(lambda: f"Computing with {threads} thread" in team.stages[2].log)  # noqa: B023
        assert team.ask(model="second")["token_ids"] == before


@pytest.mark.parametrize("holder", [0, 1])
def test_a_conversation_returns_to_the_copy_that_holds_it(team, holder):
    prompt = f"{holder} is where this was asked first. " * 10
    team.ask(prompt, node=team.addrs[holder])
    idle(team)

    with running(team, prompt + "And then?", model="chat"):
        assert loads(team.state()) == [int(index == holder) for index in range(3)]


def test_requests_that_share_a_long_system_prompt_spread_over_the_copies(team):
    idle(team)
    with contextlib.ExitStack() as stack:
        for number in range(4):
            stack.enter_context(running(team, "Be brief. " * 100 + str(number), model="chat"))
        assert loads(team.state()) == [2, 2, 0]


def test_a_plan_whose_tokenizer_cannot_be_read_is_reported_and_changes_nothing(team, models, tmp_path):
    broken = shutil.copytree(models[2], tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    before = team.state()
    release = team.activate(*team.copies, team.entry(2, broken))

    state = team.state(lambda state: state["refused_plan"])
    assert state["refused_plan"]["release"] == release
    assert state["refused_plan"]["fault"]["code"] == "model-file-unreadable"
    assert (state["release"], state["epoch"], state["serving"]) == (before["release"], before["epoch"], True)


def test_a_swap_under_one_name_holds_its_requests_and_leaves_the_other_model_alone(team, client, models):
    _, second, third = models
    before = team.all_serving(team.activate(team.entry(2, second, "small"), *team.copies))
    assert [one["epoch"] for one in before["pipelines"]] == [1, 1, 1]  # new names and a new order are free
    old = complete(client, "small").choices[0].text
    idle(team)

    with running(team, model="chat") as (_, events), ThreadPoolExecutor() as pool:
        team.client.order(f"/drain/{team.addrs[2]}")
        held = pool.submit(complete, client, "small")
        team.state(lambda state: state["pipelines"][0]["requests"]["waiting"] == 1)
        release = team.activate(team.entry(2, third, "small"), *team.copies)
        team.stages[2].kill()
        team.start_node(2, third)
        new = held.result(180).choices[0].text
        assert next(events)
    after = team.all_serving(release)

    assert old != new == complete(client, "small").choices[0].text
    assert [one["epoch"] for one in after["pipelines"][1:]] == [1, 1]
    assert after["refused_plan"] is None


def test_a_lost_copys_request_goes_on_at_the_other_with_the_same_answer(team, client):
    sampled = {"temperature": 0.9, "seed": 5}
    wanted = team.ask(node=team.addrs[1], max_tokens=300, **sampled)["token_ids"]
    idle(team)
    with (
        running(team, model="gpt-4o", **sampled) as (first, events),  # only the first copy has that name
        running(team, node=team.addrs[0], **sampled) as (_, pinned),
    ):
        team.stages.pop(0).kill()
        with pytest.raises(Refusal, match="node-lost"):  # or a deploy would take a dead copy for a good one
            list(pinned)
        state = team.state(lambda state: loads(state)[2] == 1)
        tokens = [first["token_id"], *(next(events)["token_id"] for _ in wanted[1:])]

    assert tokens == wanted
    assert [one["serving"] for one in state["pipelines"]] == [True, False, True]
    assert idle(team)["requests"]["running"] == 0
    assert complete(client, "chat").choices[0].text
    assert [get(team, f"/health{query}")[0] for query in ("", "?model=chat")] == [503, 200]  # gpt-4o is down


def test_a_removed_model_is_not_found_and_the_rest_serve_on(team):
    state = team.all_serving(team.activate(team.copies[1]))

    assert (state["epoch"], state["serving"], len(state["stages"])) == (1, True, 1)
    assert json.loads((team.folder / "state/assignment.json").read_text())["chain"][0][0] == team.addrs[1]
    with pytest.raises(Refusal, match="model-not-served"):
        team.ask(model="small")
