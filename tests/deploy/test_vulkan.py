"""A Vulkan node beside a CPU node, deployed with no internet onto Mesa's software driver."""

import json

import pytest
import torch
import transformers

from tests.ggml import ONLY_SOFTWARE, SOFTWARE, needs_mesa

from .project import Project, node, states

pytestmark = [pytest.mark.hosts, pytest.mark.long, needs_mesa]


def test_a_vulkan_node_serves_beside_a_cpu_node(make_bed, cache, tiny, tmp_path):
    nodes = [node("h1", layers="0:5"), node("h2", device="vulkan", layers="5:6")]
    online = Project(tmp_path / "online", cache)
    online.write(tiny, nodes)
    online.cli("fetch")
    judge = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(tiny)("Hello, world")["input_ids"]
    expected = judge.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]

    with make_bed(2) as bed:
        project = Project(tmp_path / "project", cache, bed)
        project.write(tiny, nodes, env=ONLY_SOFTWARE)
        assert project.refused()[0]["h2"] == ["vulkan-missing"]

        project.write(tiny, nodes, env=SOFTWARE, stall_timeout=400)
        assert states(project.json("up")) == {"h1": "joined", "h2": "joined"}
        answer = project.json("generate", "--raw", "--max-tokens", 12, "Hello, world")
        again, status = project.json("up"), project.json("status")
        has_ggml = [
            bed[name].run("find / -xdev -path '*/envs/*' -name libggml-vulkan.so.0").stdout
            for name in ("h1", "h2")
        ]

    assert answer["token_ids"] == expected.tolist()
    assert [row["changed"] for row in again["hosts"]] == [False, False]
    assert '"ggml-vulkan"' in json.dumps(status) and list(map(bool, has_ggml)) == [False, True]
