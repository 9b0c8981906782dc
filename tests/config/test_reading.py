"""A value means what was typed, however the file was saved; a bad file says where and why."""

import json
import os

import pytest

from flodl_deploy.config import load_cluster
from flodl_modules.module_utils.base.findings import Refusal

from .samples import codes, pipeline

YAML = "pipeline:\n  model: org/m\n  nodes:\n    - addr: h1:9100\n      ckpt_dir: /mes modèles\n"
JSON = json.dumps(
    {"pipeline": {"model": "org/m", "nodes": [{"addr": "h1:9100", "ckpt_dir": "/mes modèles"}]}}, indent="\t"
)
TOML = 'model = "org/m"\n[[node]]\naddr = "h1:9100"\nckpt_dir = "/mes modèles"\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"), [("c.yml", YAML), ("c.json", JSON), ("c.toml", TOML)], ids=range(3)
)
def test_every_format_and_encoding_reads_alike(load, name, text, encoding, newline):
    (node,) = load(text.replace("\n", newline).encode(encoding), name).pipeline.nodes
    assert (node.addr, node.ckpt_dir) == ("h1:9100", "/mes modèles")


def test_unquoted_layers_are_not_read_as_base_60(load):
    assert load(YAML + "      layers: 12:24\n").pipeline.nodes[0].layers == (12, 24)


@pytest.mark.parametrize(
    "text", ["no", "On", "010", "1.10", "1e3", "0x1F", "1:30", "2024-01-02", "1_000", ".inf"]
)
def test_unquoted_text_stays_as_typed(load, text):
    cluster = load(
        f"join:\n  bin: {text}\n  args:\n    - {text}\ndeploy:\n  env:\n    A: {text}\n  hosts: {{a: }}"
    )
    host = cluster.hosts[0]
    assert (host.join.bin, host.join.args, host.env) == (text, (text,), {"A": text})


def test_keys_and_variants_that_look_like_other_types_are_text(load):
    cluster = load("join: {bin: b, libtorch: 7.0}\ndeploy: {env: {NO: a, ON: b}, hosts: {007: {}, no: {}}}")
    assert [host.name for host in cluster.hosts] == ["007", "no"]
    assert (cluster.hosts[0].env, cluster.join.libtorch) == ({"NO": "a", "ON": "b"}, "rocm7.0")


@pytest.mark.parametrize("text", ["0100", "'100'", "100.0", "1e2", "1_00", "0x64", "' 100 '"])
def test_a_number_is_read_in_any_plain_spelling(load, text):
    assert load(pipeline(top=f"max_requests: {text}")).pipeline.max_requests == 100


@pytest.mark.parametrize(
    "text", [".nan", ".inf", "1e999", "'2,5'", "2 GB", "true", "-1", "0", "9" * 5000, "[2]"]
)
def test_what_is_no_amount_is_refused(errors, text):
    (error,) = errors(pipeline(f"max_ram_gb: {text}"))
    assert "max_ram_gb" in error.cause and "a number above 0" in error.fix


def test_case_and_stray_spaces_in_a_choice_do_not_matter(load):
    node = "precision: ' BF16', device: 'NVIDIA + Cpu', kv_cache: 'Host ', role: \uff21ctive"
    block = load(pipeline(node, top="placement: {policy: RAM-Balanced}")).pipeline
    assert (block.policy, block.nodes[0].precision) == ("ram_balanced", "bf16")
    assert (block.nodes[0].devices, block.nodes[0].kv_cache) == (("cuda", "cpu"), "host")


def test_templates_and_shell_syntax_stay_text(load):
    text = """{{ lookup('env', 'X') }} $(id) `id` %h 100% "a" \\n"""
    host = load(f"deploy: {{env: {{A: !unsafe {json.dumps(text)}}}, hosts: {{a: {{}}}}}}").hosts[0]
    assert host.env == {"A": text}


def test_anchors_and_merge_keys_work(load):
    text = "pipeline:\n  model: m\n  nodes:\n  - &a {addr: 'h:1', ckpt_dir: /m, precision: f32}\n"
    first, second = load(text + "  - {addr: 'h:2', <<: *a}\n").pipeline.nodes
    assert (first.port, second.port, second.precision) == (1, 2, "f32")


@pytest.mark.parametrize("text", ["", "~", "null"])
def test_a_null_with_nothing_to_delete_is_pointed_out(load, text):
    cluster = load(f"deploy:\n  home: {text}\n")
    assert (cluster.home, codes(cluster.notices)) == (None, ["blank-value"])


def test_all_faults_come_at_once_with_their_lines(errors, tmp_path):
    text = pipeline("precison: f32", "addr: 'h1:9100', precision: fp16", "addr: h3")
    found = errors(text + "deploy:\n  name: a/b\n  name: c\n  max_requests: 2\n")
    expected = [
        (4, "Did you mean precision?"),
        (5, "Did you mean f16?"),
        (5, "its own address"),
        (6, "Add the port"),
        (8, "ASCII letters"),
        (9, "Keep one"),
        (10, "Did you mean pipeline.max_requests?"),
    ]
    for finding, (line, fix) in zip(found, expected, strict=True):
        assert finding.cause.startswith(f"{tmp_path}/fdl.cluster.yml:{line}: ") and fix in finding.fix


def test_a_misspelt_required_key_is_one_fault(errors):
    (error,) = errors(YAML.replace("model:", "Model:"))
    assert error.fix == "Did you mean model?"


@pytest.mark.parametrize(
    ("name", "text", "line", "words"),
    [
        ("c.yml", "deploy:\n\tname: a\n", 2, "Indent with spaces"),
        ("c.yml", "deploy:\n  name: [a\n", 2, "brackets"),
        ("c.yml", "deploy: {}\n---\njoin: {}\n", 3, "second YAML document"),
        ("c.yml", "deploy:\n  name: a\x07\n", 2, "control character"),
        ("c.yml", "deploy:\n  name:\u00a0a\n  user: b\n", 3, "Line 2 holds a no-break space"),
        ("c.yml", "```yaml\ndeploy: {}\n```\n", 1, "Remove the ```"),
        ("c.yml", "deploy:\n  name: *a\n", 2, "no complete anchor"),
        ("c.yml", "commands: &a {b: *a}\n", 1, "no complete anchor"),
        ("c.yml", "deploy:\n  user: {{ me }}\n", 2, "never templated"),
        ("c.yml", "description: !!python/name:os.sep a\n", 1, "tags"),
        ("c.yml", "description: !vault a\n", 1, "only a token"),
        ("c.yml", "- a\n", 1, "not a map"),
        ("c.yml", "$ANSIBLE_VAULT;1.1;AES256\n6162\n", 1, "whole file is encrypted"),
        ("c.yml", "a: 1\ndescription: caf\xe9\n".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("c.json", '{\n"deploy": {},\n"deploy": {}}', 3, "given twice"),
        ("c.json", '{\n"deploy": {\n"prot": 1}}', 3, "Did you mean port?"),
        ("c.json", '{\n"deploy": {},}', 2, "trailing commas"),
        ("c.json", '{"description": "\\ud800"}', 1, "half a character"),
        ("c.toml", TOML + "layers = 12:24\n", 5, 'layers = "0:16"'),
        ("c.toml", TOML + '\n[[node]]\naddr = "h2:1"\nckpt_dir = "/m"\ndevice = "cudaa"\n', 9, "mean cuda?"),
        ("c.toml", TOML + "[placement.objective]\ncontex = 1\n", 6, "Did you mean context?"),
        ("c.toml", TOML + "[deploy]\nname = 'a'\n", 5, "fdl.deploy.yml"),
    ],
)
def test_a_broken_file_is_explained_at_its_line(errors, name, text, line, words):
    assert any(f"{name}:{line}: " in error.cause and words in str(error) for error in errors(text, name))


LAUGHS = "commands:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)
TOWER = "commands:\n  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))
PAST_A_LIMIT = {
    "size.yml": ("#" * (1 << 20) + "\n", "file-too-large"),
    "aliases.yml": (LAUGHS, "file-too-large"),
    "long-aliases.yml": (f"commands: {{a: &a {'x' * 500_000}, b: [{'*a, ' * 100}]}}", "file-too-large"),
    "deep-aliases.yml": (TOWER, "file-too-deep"),
    "depth.yml": ("[" * 500_000, "file-too-deep"),
    "depth.json": ("[" * 500_000, "file-too-deep"),
    "depth.toml": ("a = " + "[" * 500_000, "file-too-deep"),
    "key.toml": ("a." * 400_000 + "a = 1", "file-too-deep"),
    "hosts.yml": ("deploy:\n  hosts:\n" + "".join(f"    h{n}:\n" for n in range(1025)), "bad-value"),
    "faults.yml": ("".join(f"key{n}: 1\n" for n in range(5000)), "too-many-faults"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(errors, name):
    text, code = PAST_A_LIMIT[name]
    found = errors(text, name)
    assert found[-1].code == code and len(found) <= 201


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: None], ids=["pipe", "folder", "absent"])
def test_what_is_not_a_file_is_refused_without_waiting(tmp_path, make):
    make(tmp_path / "c.yml")
    with pytest.raises(Refusal) as caught:
        load_cluster(tmp_path / "c.yml")
    assert codes(caught.value.findings) == ["file-unreadable"]


@pytest.mark.parametrize(
    ("name", "is_local"), [("org/m:Q4_K_M", False), ("org/m:Q8_0/m.gguf", False), ("models/m.gguf", True)]
)
def test_a_gguf_model_is_on_the_hub_only_with_a_tag(load, name, is_local):
    model = load(YAML.replace("org/m", name)).pipeline.model
    assert model.endswith(name) and model.startswith("/") == is_local
