"""Two copies of one model and a second model on two hosts, and changes to the second under load."""

import contextlib
import json
import os
import shutil

import pytest
import yaml

from tests.bed.process import wait_until
from tests.runtime.tiny import make_tiny_model

from .project import Project, node, processes
from .redeploys import OWN_KEY, STATE

pytestmark = pytest.mark.hosts

CLIENTS = """
import http.client, json, os, sys, threading, time
def client(model, tokens):
    body = json.dumps({"model": model, "prompt": "Hi", "max_tokens": tokens, "temperature": 0})
    while not os.path.exists("/tmp/clients.stop"):
        try:
            connection = http.client.HTTPConnection("h1:1337", timeout=400)
            connection.request("POST", "/v1/completions", body, {"Authorization": "Bearer " + sys.argv[1]})
            response = connection.getresponse()
            reply = json.load(response)
            outcome = response.status, reply["choices"][0]["text"] if response.status == 200 else reply
        except Exception as error:
            outcome = 0, repr(error)
        os.write(1, (json.dumps([model, *outcome]) + "\\n").encode())
        time.sleep(0.2)
for model in sys.argv[2:]:
    threading.Thread(target=client, args=(model, 40)).start()
"""


@contextlib.contextmanager
def clients(host, *names):
    """A client for each name asks until the block ends. Yields the answers by name, filled in then."""
    host.write("/tmp/clients.py", CLIENTS)
    host.run(
        "rm -f /tmp/clients.stop /tmp/clients.log; systemd-run --collect --unit clients "
        f"-p StandardOutput=file:/tmp/clients.log python3 /tmp/clients.py {OWN_KEY} {' '.join(names)}"
    )

    def outcomes():
        return list(map(json.loads, host.run("cat /tmp/clients.log").stdout.splitlines()))

    def await_answers_since(count):
        wait_until(
            lambda: all([one[0] for one in outcomes()[count:]].count(name) > 2 for name in names), "answers"
        )

    answers = {}
    try:
        await_answers_since(0)
        yield answers
        await_answers_since(len(outcomes()))
    finally:
        host.run("touch /tmp/clients.stop")
    wait_until(lambda: host.run("systemctl -q is-active clients", check=False).returncode, "the clients' end")
    assert [one for one in outcomes() if one[1] != 200] == []
    answers.update({name: {text for model, _, text in outcomes() if model == name} for name in names})


def pids(bed):
    """The process of each service, by host and name."""
    found = {}
    for name in ("h1", "h2"):
        for file in bed[name].run(f"ls {STATE}/run/*.status", check=False).stdout.split():
            service = file.rpartition("/")[2].removesuffix(".status")
            found[name, service] = json.loads(bed[name].run(f"cat {file}").stdout)["child"]
    return found


def block(model, name, host, port=9100, **more):
    return {"model": str(model), "names": name, "nodes": [node(host, port=port)], **more}


class Site(Project):
    def serve(self, *first):
        """Write a file with these blocks, and then the two copies."""
        deploy = {"ssh_config": str(self.bed.ssh_config), "api_key_file": "key", "controller": {"host": "h1"}}
        deploy["env"] = {"OMP_WAIT_POLICY": os.environ["OMP_WAIT_POLICY"]}
        self.file.write_text(yaml.safe_dump({"pipelines": [*first, *self.copies], "deploy": deploy}))

    def up(self, *first):
        self.serve(*first)
        verdict = self.json("up")
        assert verdict["serving"]
        return verdict


@pytest.fixture(scope="module")
def site(make_bed, cache, give_environment, tiny, tmp_path_factory):
    with make_bed(2) as bed:
        give_environment(*bed.hosts)
        site = Site(tmp_path_factory.mktemp("pipelines"), cache, bed)
        (site.folder / "key").write_text(OWN_KEY)
        site.copies = [block(tiny, "chat", host, max_requests=4) for host in ("h1", "h2")]
        assert f"{tiny} answers as chat (copy 2) through 1 stage" in site.up()["notes"]
        site.started = pids(bed)
        yield site


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [make_tiny_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in (1, 2)]


def test_a_model_is_added_and_swapped_while_the_others_serve(site, models):
    host = site.bed["h1"]
    with clients(host, "chat", "chat") as first:
        site.up(block(models[0], "mini", "h2", 9101, serve_weights=True))
    with clients(host, "chat", "chat", "mini") as second:
        site.up(block(models[1], "mini", "h2", 9101, serve_weights=True))

    assert len(first["chat"] | second["chat"]) == 1 and len(second["mini"]) == 2
    assert site.started.items() <= pids(site.bed).items()
    pipelines = site.json("status")["pipelines"]
    assert [(one["names"], one["epoch"]) for one in pipelines[1:]] == [(["chat"], 1)] * 2
    asked = site.json("generate", "--raw", "--model", "mini", "--max-tokens", 40, "Hi")
    assert asked["text"] in second["mini"]
    kept = host.run("find / -xdev -path '*flodl-shards*-1337/*' -name 'norm*'", check=False).stdout
    assert len(kept.split()) == 1  # of the model that is served now
    plan = site.cli("plan").stdout
    assert plan.count("as already deployed") == 3 and plan.count("nothing to do") == 2, plan


@pytest.mark.long
def test_a_swap_that_fails_is_rolled_back_and_fails_no_request(site, models, tmp_path):
    site.up(block(models[0], "mini", "h2", 9101))
    broken = shutil.copytree(models[1], tmp_path / "broken")
    (broken / "tokenizer.json").write_text('{"model": {"type": "none"}}')
    site.serve(block(broken, "mini", "h2", 9101))

    with clients(site.bed["h1"], "chat", "mini") as answers:
        done = site.cli("up", "--json", expect=1)

    assert "[model-file-unreadable]" in done.stderr and "[rolled-back]" in done.stdout, done.output
    assert [len(texts) for texts in answers.values()] == [1, 1]
    assert site.started.items() <= pids(site.bed).items()


@pytest.mark.long
def test_a_model_is_removed_and_a_whole_copy_drained_while_the_other_serves(site):
    with clients(site.bed["h1"], "chat", "chat") as answers:
        site.up()
        assert site.json("drain", "h2")["serving"]

    assert len(answers["chat"]) == 1
    assert [stage["addr"] for stage in site.json("status")["stages"]] == ["h1:9100"]
    assert not processes(site.bed["h2"])
    assert {key: pid for key, pid in site.started.items() if key[0] == "h1"}.items() <= pids(site.bed).items()
