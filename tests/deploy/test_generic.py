"""GPT-2 from the hub, in transformers' layers, on two test hosts."""

import pytest

from tests.runtime.test_generic_serving import greedy

from .project import Project, node
from .standbys import brought_up, pid, serving

pytestmark = [pytest.mark.hosts, pytest.mark.long, pytest.mark.timeout(1800)]
MODEL = "openai-community/gpt2"
COUNTING = "Counting on: " + ", ".join(map(str, range(75)))  # over one chunk, and no choice in it is close


def test_gpt2_is_deployed_with_a_packed_stage_and_outlives_it(make_bed, cache, tmp_path):
    (expected,) = greedy(MODEL, [COUNTING], 48)
    standby = node("h1", port=9101, precision="int8", role="standby", standby_for="h2:9100")
    nodes = [node("h1", max_ram_gb=1.2), node("h2", precision="int8"), standby]
    online = Project(tmp_path / "online", cache)
    stage = {"addr": "stage.invalid:9100", "ssh": "stage.invalid", "ckpt_dir": "models"}
    online.write(MODEL, [stage], controller={"host": "controller.invalid", "ssh": "controller.invalid"})
    online.cli("fetch")

    with make_bed(2) as bed:
        project = Project(tmp_path, cache, bed)
        project.write(MODEL, nodes, pipeline={"heartbeat_timeout": 10, "speculation": False})
        with brought_up(project, "h1") as lab:
            assert all(stage["kernel"].startswith("transformers on") for stage in lab.settle()["stages"])
            running = pid(bed["h2"], "node-9100")
            assert project.json("up")["serving"] and pid(bed["h2"], "node-9100") == running

            assert [event["token_id"] for event in lab.ask(COUNTING, 48, bed["h2"].kill)] == expected
            assert serving(lab.state()) == ["h1:9100", "h1:9101"]
