"""Named keys on a running cluster, through `fdl-deploy key` of an admin who did not deploy it."""

import json
import re

import pytest
from typer.testing import CliRunner

from flodl_deploy.main import make_app
from flodl_runtime.links.request_log import STRANGERS_A_MINUTE

from .rig import Rig, until
from .test_openai import TEXT, fetch, figures

pytestmark = pytest.mark.slow
TOKEN = "f00d" * 8
SECRET = "The launch code is 0000, and nobody else may learn it."


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("keys"), tiny, [0, 6], token=TOKEN) as rig:
        yield rig.start()


@pytest.fixture
def cli(rig, tmp_path, monkeypatch):
    """The token lies only where a deploy leaves it on the controller's host."""
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "mine"))
    release = tmp_path / "theirs/clusters/lab/hosts/localhost/current"
    release.mkdir(parents=True)
    (release / "token").write_text(TOKEN)
    deploy = {"name": "lab", "port": rig.port, "home": str(tmp_path / "theirs"), "token_env": "UNSET_HERE"}
    pipeline = {"model": "a/b", "nodes": [{"addr": rig.addrs[0], "ckpt_dir": "m"}]}
    (file := tmp_path / "fdl.cluster.yml").write_text(json.dumps({"deploy": deploy, "pipeline": pipeline}))

    def run(*words):
        result = CliRunner().invoke(make_app(words[:1]), [*words, "-f", str(file)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    return run


def ask(rig, key, **fields):
    body = {"prompt": SECRET, "max_tokens": 3, "ignore_eos": True, **fields}
    status, _, text = fetch(rig, "POST", TEXT, body, {"Authorization": f"Bearer {key}"})
    return status, json.loads(text)


def test_a_second_admin_gets_the_default_key_and_an_answer(rig, cli):
    assert ask(rig, cli("key"), prompt="Hi")[0] == 200
    assert json.loads(cli("generate", "Hi", "--raw", "--json", "--max-tokens", "2"))["token_ids"]


def test_a_key_is_counted_and_logged_by_name_until_it_is_revoked(rig, cli):
    ada, bob = cli("key", "ada"), cli("key", "bob")
    assert cli("key", "ada") == ada != bob
    assert [ask(rig, ada)[0], ask(rig, ada, top_p=SECRET)[0]] == [200, 400]
    epoch = rig.state()["epoch"]

    cli("key", "ada", "--revoke")

    assert [ask(rig, ada)[0], ask(rig, bob)[0], rig.state()["epoch"]] == [401, 200, epoch]
    assert re.search(r"ada .* revoked\nbob .* valid", cli("key", "--list"))
    found = figures(rig)
    assert [found["flodl_key_requests_total", name] for name in ("ada", "bob")] == [2, 1]
    assert found["flodl_key_tokens_total", "ada", "generated"] == 3
    assert found["flodl_key_tokens_total", "ada", "prompt"] == len(SECRET)
    for line in (
        r"200 key=ada .*generated_tokens=3 outcome=answered",
        "400 key=ada",
        "401 outcome=wrong-api",
    ):
        until(lambda line=line: re.search(f"127.0.0.1 POST '{TEXT}' {line}", rig.controller.log))
    assert not any(text in rig.controller.log for text in ("launch", ada, bob))


def test_a_prefix_is_cached_only_for_its_own_key(rig, cli):
    eve, joe = cli("key", "eve"), cli("key", "joe")
    usages = [ask(rig, key)[1]["usage"] for key in (joe, eve, joe)]
    assert [one["prompt_tokens_details"]["cached_tokens"] for one in usages] == [0, 0, len(SECRET) - 1]


def test_a_name_that_is_issued_again_does_not_get_its_former_keys_prefixes(rig, cli):
    assert ask(rig, cli("key", "guest"))[0] == 200
    cli("key", "guest", "--revoke")
    assert ask(rig, cli("key", "guest"))[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_an_api_key_cannot_manage_keys(rig, cli):
    headers = {"Authorization": f"Bearer {cli('key')}"}
    statuses = [fetch(rig, verb, "/keys?name=bob", None, headers)[0] for verb in ("GET", "PUT", "DELETE")]
    assert statuses == [401] * 3


def test_strangers_cannot_flush_the_log(rig):
    for _ in range(3 * STRANGERS_A_MINUTE):
        fetch(rig, "GET", "/nothing%0Ahere", None, {})
    assert 0 < rig.controller.log.count("GET '/nothing?here' 404") < 3 * STRANGERS_A_MINUTE
    assert "go unlogged" in rig.controller.log
