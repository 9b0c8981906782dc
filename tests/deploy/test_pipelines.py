"""Two copies of one model and a second model on two hosts, and changes to the second under load."""

import contextlib
import json
import os

import pytest
import yaml

from tests.bed.process import wait_until
from tests.runtime.tiny import make_tiny_model

from .project import Project, node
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


def test_a_model_is_added_and_swapped_while_the_others_serve(make_bed, cache, tiny, tmp_path):
    small, better = (
        make_tiny_model(tmp_path / name, seed=seed) for seed, name in enumerate(("small", "better"), 1)
    )
    with make_bed(2) as bed:
        project = Project(tmp_path / "project", cache, bed)
        (project.folder / "key").write_text(OWN_KEY)
        deploy = {"ssh_config": str(bed.ssh_config), "api_key_file": "key", "controller": {"host": "h1"}}
        deploy["env"] = {"OMP_WAIT_POLICY": os.environ["OMP_WAIT_POLICY"]}

        def block(model, name, host, port=9100, **more):
            return {"model": str(model), "names": name, "nodes": [node(host, port=port)], **more}

        def up(*first):
            copies = [block(tiny, "chat", host, max_requests=4) for host in ("h1", "h2")]
            project.file.write_text(yaml.safe_dump({"pipelines": [*first, *copies], "deploy": deploy}))
            verdict = project.json("up")
            assert verdict["serving"]
            return verdict

        assert f"{tiny} answers as chat (copy 2) through 1 stage" in up()["notes"]
        started = pids(bed)

        with clients(bed["h1"], "chat", "chat") as first:
            up(block(small, "mini", "h2", 9101, serve_weights=True))
        with clients(bed["h1"], "chat", "chat", "mini") as second:
            up(block(better, "mini", "h2", 9101, serve_weights=True))

        assert len(first["chat"] | second["chat"]) == 1 and len(second["mini"]) == 2
        assert started.items() <= pids(bed).items()
        pipelines = project.json("status")["pipelines"]
        assert [(one["names"], one["epoch"]) for one in pipelines[1:]] == [(["chat"], 1)] * 2
        assert all(one["requests"]["steps"] for one in pipelines)
        asked = project.json("generate", "--raw", "--model", "mini", "--max-tokens", 40, "Hi")
        assert asked["text"] in second["mini"]
        kept = bed["h1"].run("find / -xdev -path '*flodl-shards*-1337/*' -name 'norm*'", check=False).stdout
        assert len(kept.split()) == 1  # of the model that is served now
        plan = project.cli("plan").stdout
        assert plan.count("as already deployed") == 3 and plan.count("nothing to do") == 2, plan
