"""An embedding model from the hub, deployed beside a chat model and then alone."""

import json
import os

import numpy as np
import pytest
import yaml

from tests.runtime.embedders import MINILM, TEXTS
from tests.runtime.test_embedding_models import RECORDED, close

from .project import Project, node, states
from .redeploys import OWN_KEY

pytestmark = [pytest.mark.hosts, pytest.mark.long]
CLIENT = """
import json, sys, openai
client = openai.OpenAI(base_url="http://h1:1337/v1", api_key=sys.argv[1])
print(json.dumps([one.embedding for one in client.embeddings.create(model="embed", input=sys.argv[2:]).data]))
"""


def test_one_address_gives_vectors_and_text_and_then_only_vectors(make_bed, cache, tiny, tmp_path):
    with make_bed(1) as bed:
        project = Project(tmp_path, cache, bed)
        (tmp_path / "key").write_text(OWN_KEY)
        deploy = {"ssh_config": str(bed.ssh_config), "api_key_file": "key"}
        deploy["env"] = {"OMP_WAIT_POLICY": os.environ["OMP_WAIT_POLICY"]}
        embedder = {"model": MINILM, "names": "embed", "nodes": [node("h1")]}
        chat = {"model": str(tiny), "names": "chat", "nodes": [node("h1", port=9101)]}

        def up(**blocks):
            project.file.write_text(yaml.safe_dump({**blocks, "deploy": deploy}))
            assert states(verdict := project.json("up")) == {"h1": "joined"} and verdict["serving"]
            vectors = json.loads(project.run("python", "-c", CLIENT, OWN_KEY, *TEXTS).stdout)
            assert close(np.array(vectors)[:, ::7], json.loads(RECORDED.read_text())["minilm"])

        online = Project(tmp_path / "online", cache)
        online.write(MINILM, [{"addr": "stage.invalid:9100", "ssh": "stage.invalid", "ckpt_dir": "models"}])
        online.cli("fetch")
        up(pipelines=[embedder, chat])
        assert len(project.json("generate", "Hi", "--max-tokens", 3)["token_ids"]) == 3
        assert "requests of 256 tokens, no KV cache" in project.cli("plan").stdout

        # The controller restarts, and answers only once an input has passed.
        deploy["stall_timeout"] = 171
        up(pipeline=embedder)
        assert "/v1/embeddings from 'embed'" in project.cli("generate", "Hi", expect=None).stderr
