"""Hosts that download their own share of a gated model, from a hub on their network."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.runtime.tiny import make_tiny_model

from .project import REPO, Project, node, states

pytestmark = [pytest.mark.hosts, pytest.mark.long]
TOKEN = "hf_the_token_of_a_test"
SERVE = f"""
import pathlib, sys
from tests.control.hub import FakeHub
hub = FakeHub(pathlib.Path(sys.argv[1]), "198.18.0.254")
hub.token = "{TOKEN}"
print(hub.url, flush=True)
for _ in sys.stdin:
    print(hub.sent, flush=True)
"""


def test_hosts_download_their_shares_and_keep_no_token(make_bed, cache, tmp_path):
    tiny = make_tiny_model(tmp_path / "tiny", max_shard_size="300KB", seed=17)  # the cache has no hash of it
    nodes = [node("h1", layers="0:3"), node("h2", user="op", layers="3:6", precision="int8")]
    judge = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(tiny)("Hello", return_tensors="pt")
    size = sum(file.stat().st_size for file in tiny.glob("*.safetensors"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": REPO}

    with (
        make_bed(2) as bed,
        subprocess.Popen(bed.command([sys.executable, "-c", SERVE, tiny]), **pipes) as hub,
    ):

        def sent():
            print(file=hub.stdin, flush=True)
            return int(hub.stdout.readline())

        project = Project(tmp_path / "project", cache, bed)
        project.env.update(HF_ENDPOINT=hub.stdout.readline().strip(), HF_TOKEN=TOKEN)
        astray = {"h2": {"env": {"http_proxy": "http://127.0.0.1:9"}}}  # nothing listens there on that host
        project.write("lab/tiny", nodes, weights_from="hub", hosts=astray)
        assert project.refused()[0]["h2"] == ["hub-unreachable"]

        project.write("lab/tiny", nodes, weights_from="hub")
        first = project.cli("up", "-vvv")
        downloaded, again = sent(), project.json("up")
        answer = project.json("generate", "--raw", "--max-tokens", 1, "Hello")
        assert sent() == downloaded
        search = f"journalctl; grep -raH -D skip --exclude-dir=envs {TOKEN} /root /home /tmp /run || true"
        traces = [
            line for host in bed.hosts for line in host.run(search).stdout.splitlines() if TOKEN in line
        ]

    assert TOKEN not in first.output and not traces
    assert size * 0.95 < downloaded < size * 1.1 and not list(cache.glob("models/lab--tiny/*/*.safetensors"))
    assert states(again) == {"h1": "joined", "h2": "joined"} and not any(
        row["changed"] for row in again["hosts"]
    )
    assert answer["token_ids"] == [judge(**prompt).logits[0, -1].argmax()]
    assert "no hash covers" in " ".join(first.output.split())
