"""Clones of a pipeline's image serve a model on the private network. The tests share them, in this order.

h4 has the controller, and the file lists no node. h1 is the builder, and then a clone like h2 and h3.
h2 is behind the NAT of h5.
"""

import json

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from flodl_modules.module_utils.network.settings import Names
from tests.bed.nat import put_behind_nat
from tests.deploy.project import Project, states

from .support import INPUTS, TOKEN, await_line, eventually, secrets_on

pytestmark = pytest.mark.hosts
PROMPT = "Hello there"


@pytest.fixture(scope="module")
def project(make_bed, cache, tiny, tmp_path_factory):
    with make_bed(5) as bed:
        project = Project(tmp_path_factory.mktemp("clones"), cache, bed)
        window = {"discovery": True, "min_rank_start": 2, "target_ranks": 2, "token": TOKEN}
        content = {
            "cluster": {"controller": {"host": "h4", "path": "/srv", "join": window}, "workers": []},
            "pipeline": {"model": str(tiny), "discover": {"device": "cpu", "precision": "f32", "port": 9200}},
            "deploy": {
                "user": "op",
                "network": "wireguard",
                "ssh_config": str(bed.ssh_config),
                "env": {"OMP_WAIT_POLICY": "PASSIVE"},
            },
        }
        project.file.write_text(yaml.safe_dump(content))
        yield project


@pytest.fixture(scope="module")
def disk(project):
    assert states(project.json("image", "-i", "h1,", "--seal")) == {"h1": "sealed"}
    return project.bed["h1"].save()


@pytest.fixture(scope="module")
def expected(tiny):
    prompt = AutoTokenizer.from_pretrained(tiny)(PROMPT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    return model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :].tolist()


def answer(project):
    return project.json("generate", PROMPT, "--raw", "--max-tokens", "6", "--temperature", "0")["token_ids"]


def state(project):
    ask = "curl -s $(ip -o -4 address show {} | grep -o 'inet [0-9.]*' | cut -c6-):1337/state.json"
    return json.loads(project.bed["h4"].run(ask.format(Names("default").interface)).stdout)


def roles(project):
    return {one["host"]: one["role"] for one in state(project)["stages"] if one["state"] == "joined"}


def name_of(host):
    return await_line(host, r"this is (\S+),")[1]


def test_the_image_holds_no_secret_no_weights_and_no_network(disk):
    assert secrets_on(disk, TOKEN) == []
    assert list(disk.folder.glob("home/op/**/*.safetensors")) == []
    assert not (disk.folder / "var/lib/flodl-network").exists()


def test_a_pipeline_with_no_nodes_deploys_and_says_what_it_waits_for(project):
    verdict = project.json("up")
    assert (states(verdict), verdict["serving"]) == ({"h4": "joined"}, False)
    assert "waits for nodes that dial in, and has 0 of 2" in verdict["notes"][0]


def test_two_clones_get_addresses_layers_and_weights_and_answer_rightly(project, disk, expected):
    bed = project.bed
    bed["h1"].clone(disk, {f"{INPUTS}/token": TOKEN})
    bed["h2"].clone(disk)
    put_behind_nat(bed, bed["h2"], bed["h5"])
    bed["h2"].write(f"{INPUTS}/token", TOKEN)

    eventually(lambda: state(project)["serving"], "the pipeline to form", bed.hosts[:2])

    assert {one["addr"] for one in state(project)["stages"]} == {f"{name_of(h)}:9200" for h in bed.hosts[:2]}
    assert answer(project) == expected
    keys = {host.run(f"wg show {Names('default').interface} public-key").stdout for host in bed.hosts[:2]}
    assert len(keys) == 2


def test_a_later_clone_is_a_standby_and_takes_the_place_of_a_lost_one(project, disk, expected):
    lost, kept, late = project.bed.hosts[:3]
    late.clone(disk, credentials={"flodl.token": TOKEN})
    wanted = {name_of(kept): "active", name_of(late): "active"}
    eventually(lambda: roles(project).get(name_of(late)) == "standby", "a standby", [late])

    lost.kill()

    eventually(lambda: roles(project) == wanted and state(project)["serving"], "the failover", [kept, late])
    assert answer(project) == expected
