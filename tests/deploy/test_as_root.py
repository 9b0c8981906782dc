"""The real model over three hosts that have no compiler, pip, rsync or git. The tests share one cluster."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.bed.process import wait_until
from tests.manual.pages import example, follow
from tests.runtime.test_applications import APPLICATIONS, PROGRAMS
from tests.runtime.tiny import make_tiny_model
from tests.teardown.snapshot import snapshot, undocumented

from .project import BIN, SMOL, Project, changes, node, processes, states

pytestmark = pytest.mark.hosts
HOSTS = ["h1", "h2", "h3"]
CHECKPOINT_BYTES = 269_060_552
EXACT = {"bf16": "f32"}  # for the manual's precision, so that answers equal those of transformers
OWN_KEY = "a-key-of-my-very-own"
TOOLS = [
    "gcc*",
    "g++*",
    "cc",
    "c++",
    "clang*",
    "x86_64-linux-gnu-g*",
    "make",
    "pip*",
    "rsync",
    "git*",
    "curl",
    "wget",
]


@pytest.fixture(scope="module")
def project(make_bed, cache, tmp_path_factory):
    with make_bed(3) as bed:
        for host in bed.hosts:
            host.hide(
                *(f"/usr/bin/{tool}" for tool in TOOLS),
                "/usr/lib/python3*/ensurepip",
                "/usr/lib/python3/dist-packages",
            )
        project = Project(tmp_path_factory.mktemp("root"), cache, bed)
        project.before = {host.name: snapshot(host) for host in bed.hosts}
        project.write(**example("serve.md", EXACT)["pipeline"])
        follow(project, "serve.md#plan", EXACT)
        project.first_run = project.playbook("-vvv", "--diff")
        yield project


def shards(host):
    """Each weight file's name with its inode and size."""
    listing = host.run("find ~/models -name '*.safetensors' -printf '%f %i %s\\n'").stdout
    return {name: (inode, int(size)) for name, inode, size in map(str.split, listing.splitlines())}


def test_every_host_ends_joined(project):
    assert all(f"{name}: joined\n" in project.first_run.stdout for name in HOSTS)
    state = project.json("status")
    assert sorted(member["host"] for member in state["members"]) == HOSTS
    assert project.bed["h2"].run("systemctl is-enabled flodl-default-h2-node-9100").stdout == "enabled\n"
    assert project.bed["h2"].run("command -v gcc pip3 rsync git; python3 -m pip", check=False).stdout == ""


def test_the_manuals_commands_serve_and_gate(project):
    assert example("ci.md") == example("serve.md")
    follow(project, "serve.md#deploy", {"changed": "no change"})
    follow(project, "serve.md#ask")
    follow(project, "ci.md#check")
    assert "<testcase" in (project.folder / "probe.xml").read_text()


def test_a_cpu_host_gets_no_cuda(project):
    packages = (
        project.bed["h3"].run("ls ~/.flodl/clusters/default/hosts/h3/current/env/lib/*/site-packages").stdout
    )
    assert "+cpu.dist-info" in packages
    assert "nvidia" not in packages


def test_no_node_holds_more_than_its_share(project):
    held = [sum(size for _, size in shards(host).values()) for host in project.bed.hosts]
    assert sum(held) > CHECKPOINT_BYTES
    assert max(held) <= 0.6 * CHECKPOINT_BYTES


def test_the_answer_is_that_of_transformers(project):
    import torch
    import transformers

    folder = next((project.home / "cache/models").glob("*SmolLM2*/*/config.json")).parent
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer("The three primary colours are", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt.input_ids.shape[1] :]

    answer = project.json("generate", "--raw", "--max-tokens", 32, "The three primary colours are")

    assert answer["token_ids"] == expected.tolist()


def test_chat_remembers_the_conversation(project):
    talk = project.cli("chat", "--json", "--max-tokens", 4, input="Hello\nHello\n/reset\nHello\n")
    first, second, afresh = (json.loads(line)["prompt_tokens"] for line in talk.stdout.splitlines())
    assert second > first == afresh


def fetch(host, url, key=""):
    """The status and the body, as a program on that host gets them."""
    program = (
        "import http.client, sys; _, _, place, path = sys.argv[1].split('/', 3);"
        "c = http.client.HTTPConnection(place);"
        "c.request('GET', '/' + path, None, {'Authorization': sys.argv[2]});"
        "r = c.getresponse(); print(r.status, r.read().decode())"
    )
    status, _, body = host.run(shlex.join(["python3", "-c", program, url, f"Bearer {key}"])).stdout.partition(
        " "
    )
    return int(status), body


def test_the_api_wants_the_key_from_every_host(project):
    found, (h1, h2, _) = project.json("key"), project.bed.hosts
    assert found["base_url"] in project.first_run.stdout and found["key"] not in project.first_run.output
    assert fetch(h2, found["base_url"] + "/models")[0] == 401
    assert SMOL in fetch(h2, found["base_url"] + "/models", found["key"])[1]
    assert fetch(h1, "http://localhost:1337/v1/models")[0] == 401
    assert "<title>" in fetch(h2, found["dashboard"])[1]


def ask_with_openai(project):
    """As the manual has a user do it, from the control node."""
    program = "import openai; c = openai.OpenAI(); print(c.base_url, c.models.list().data[0].id)"
    line = f'eval "$({BIN}/fdl-deploy key --export)" && {BIN}/python -c {shlex.quote(program)}'
    return project.run("/bin/sh", "-c", line).stdout.split()


def test_key_export_sets_up_the_openai_client_for_https(project):
    assert ask_with_openai(project) == ["https://h1:1337/v1/", SMOL]


def test_programs_for_openai_run_unchanged(project):
    line = f'eval "$({BIN}/fdl-deploy key --export)" && {BIN}/python {shlex.quote(str(APPLICATIONS))}'
    assert project.run("/bin/sh", "-c", line).stdout.split() == PROGRAMS


def test_the_token_is_private_and_never_printed(project):
    (kept,) = project.home.glob("clusters/default/control/*/token")
    token = kept.read_text().strip()
    host = project.bed["h2"]
    assert kept.stat().st_mode & 0o777 == 0o600
    assert (
        host.run(f"grep -rlF {token} ~/.flodl/clusters/*/hosts/*/releases | xargs stat -c %a").stdout
        == "600\n"
    )
    seen = (
        project.first_run.output
        + project.cli("logs", "h1").stdout
        + host.run("ps axeww; journalctl -q").stdout
    )
    assert "Serving" in seen
    assert token not in seen


def test_a_second_run_changes_and_restarts_nothing(project):
    before = [processes(host) for host in project.bed.hosts]
    assert changes(project.playbook()) == dict.fromkeys(HOSTS, 0)
    assert [processes(host) for host in project.bed.hosts] == before


def test_a_model_that_cannot_be_read_is_refused_by_file_and_fix_and_the_running_one_stays_up(project):
    def cut_short(file):
        file.write_bytes(file.read_bytes()[:-100])

    def quantize(file):
        config = json.loads(file.read_text()) | {"quantization_config": {"quant_method": "unheard-of"}}
        file.write_text(json.dumps(config))

    good = make_tiny_model(project.folder / "whole", max_shard_size="300KB")
    text, before = project.file.read_text(), [processes(host) for host in project.bed.hosts]
    for name, damage, fix in (
        (max(good.glob("*.safetensors")).name, cut_short, "Download it again"),
        ("config.json", quantize, "Choose the model's unquantised checkpoint"),
        ("tokenizer.json", Path.unlink, "Save the tokenizer"),
    ):
        folder = shutil.copytree(good, project.folder / damage.__name__)
        damage(folder / name)
        try:
            content = yaml.safe_load(text)
            content["pipeline"]["model"] = str(folder)
            project.file.write_text(yaml.safe_dump(content))
            said = " ".join(project.cli("up", expect=2).stderr.split())
        finally:
            project.file.write_text(text)
        assert name in said and fix in said, said

    assert [processes(host) for host in project.bed.hosts] == before
    assert project.json("generate", "--max-tokens", 1, "Hi")["token_ids"]


def test_another_control_node_takes_over_without_a_change(project, cache, tmp_path):
    other = Project(tmp_path, cache, project.bed)
    other.file.write_text(project.file.read_text())
    assert other.json("key")["key"] == project.json("key")["key"]  # with no deploy, through SSH alone
    assert other.json("generate", "--max-tokens", 1, "Hi")["token_ids"]
    assert not list(other.home.glob("clusters/*/control/*/token"))

    run = other.playbook("-vvv")

    assert changes(run) == dict.fromkeys(HOSTS, 0)
    assert next(other.home.glob("clusters/*/control/*/token")).read_text().strip() not in run.output
    assert other.json("generate", "--max-tokens", 1, "Hi")["token_ids"]


def test_the_cluster_comes_back_by_itself(project):
    project.bed["h1"].kill()  # the controller's host
    project.bed["h3"].reboot()
    project.bed["h1"].boot()

    wait_until(project.is_serving, "the cluster to serve again")

    assert "Paris" in project.cli("generate", "What is the capital of France?").stdout


def test_a_new_plan_moves_only_the_layers_that_changed_and_spares_a_running_answer(project):
    first, second, third = (stage["layers"] for stage in project.json("status")["stages"])
    edge, end = map(int, second.split(":"))
    before = [shards(host) for host in project.bed.hosts]
    nodes = [node("h1", layers=f"0:{edge + 1}"), node("h2", layers=f"{edge + 1}:{end}"), node("h3")]
    (project.folder / "key").write_text(OWN_KEY)
    project.write(SMOL, nodes, api_key_file="key")

    deploy = project.start("fdl-deploy", "up", "--json")
    next(line for line in deploy.stderr if "weight file" in line)
    answer = project.json("generate", "--raw", "--max-tokens", 200, "1, 2, 3, 4,")
    verdict = json.loads(deploy.communicate(timeout=300)[0])

    assert len(answer["token_ids"]) == 200
    assert states(verdict) == dict.fromkeys(HOSTS, "joined")
    assert [stage["layers"] for stage in project.json("status")["stages"]] != [first, second, third]
    after, moved = [shards(host) for host in project.bed.hosts], f"layer-{edge}.safetensors"
    assert after[0] == {**before[0], moved: after[0][moved]}
    assert after[1] == {name: file for name, file in before[1].items() if name != moved}
    assert after[2] == before[2]


def test_a_key_of_ones_own_is_wanted_on_loopback_too_and_is_kept_on_no_host(project):
    host, url = project.bed["h1"], "http://localhost:1337/v1/models"
    assert project.cli("key").stdout == OWN_KEY + "\n"
    assert (fetch(host, url)[0], fetch(host, url, OWN_KEY)[0]) == (401, 200)
    assert host.run(f"grep -rlF {OWN_KEY} ~/.flodl/clusters/*/hosts/*/releases", check=False).stdout == ""


def test_a_certificate_of_ones_own_is_served_and_a_draft_model_joins_the_last_stage(project, cache):
    draft = make_tiny_model(project.folder / "draft", vocab_size=49152, max_position_embeddings=8192)
    shutil.copy(next(cache.glob("models/*SmolLM2-135M*/*/tokenizer.json")), draft)
    names = "-subj /CN=ours -addext subjectAltName=DNS:h1"
    project.run(
        "/usr/bin/openssl", *f"req -x509 -newkey rsa:2048 -nodes -out tls.crt -keyout tls.key {names}".split()
    )
    content = yaml.safe_load(project.file.read_text())
    content["deploy"] |= {"tls_cert_file": "tls.crt", "tls_key_file": "tls.key"}
    content["pipeline"]["draft_model"] = "./draft"
    project.file.write_text(yaml.safe_dump(content))

    project.cli("up")

    assert ask_with_openai(project) == ["https://h1:1337/v1/", SMOL]
    fetch_it = "import ssl; print(ssl.get_server_certificate(('h1', 1337)), end='')"
    assert project.run("python", "-c", fetch_it).stdout == (project.folder / "tls.crt").read_text()
    assert project.json("status")["draft_model"]["addr"] == "h3:9100"
    held = [sum(name.startswith("draft-") for name in shards(host)) for host in project.bed.hosts]
    assert held == [0, 0, 9]


def test_down_stops_the_others_when_one_is_dead_and_holds_across_a_reboot(project):
    h1, h2, h3 = project.bed.hosts
    h3.run("systemctl stop ssh; pgrep -x sshd | xargs -r kill")

    assert states(project.json("down", expect=1)) == {"h1": "down", "h2": "down", "h3": "failed"}

    h3.run("systemctl start ssh; rm ~/.flodl/clusters/default/hosts/h3/state/services.json")
    h1.reboot()
    h1.run("systemctl is-system-running --wait", check=False)
    rows = project.json("down", "--check", expect=1)["hosts"]
    assert [row["steps"] for row in rows] == [[], [], ["remove node-9100"]]
    assert [len(processes(host)) for host in (h1, h2, h3)] == [0, 0, 2]
    assert [row["changed"] for row in project.json("down")["hosts"]] == [False, False, True]
    assert processes(h3) == []
    assert "controller-unreachable" in project.cli("status", expect=1).stderr


def test_up_after_down_sends_nothing_again(project):
    verdict = project.json("up")

    assert states(verdict) == dict.fromkeys(HOSTS, "joined")
    steps = {step for row in verdict["hosts"] for step in row["steps"]}
    steps.discard("remove what it no longer needs")  # the release that a node had run from until `down`
    assert {step.split()[0] for step in steps} == {"install", "start"}


def test_a_purge_finds_an_old_ckpt_dir_and_leaves_only_what_the_manual_lists(project):
    project.bed["h2"].run("echo mine > ~/models/tuned.safetensors")
    project.write(SMOL, [node(name, ckpt_dir="/srv/elsewhere") for name in HOSTS])

    assert states(project.json("down", "--purge")) == dict.fromkeys(HOSTS, "purged")

    left = [undocumented(host, project.before[host.name]) for host in project.bed.hosts]
    assert left == [[], ["/root/models", "/root/models/tuned.safetensors"], []]
    assert [host.run("ls -d ~/.flodl", check=False).stdout for host in project.bed.hosts] == [""] * 3
    assert [processes(host) for host in project.bed.hosts] == [[], [], []]
    assert [path.name for path in project.home.iterdir()] == ["cache"]
