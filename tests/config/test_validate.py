import json
import subprocess
import sys
from pathlib import Path

import pytest

from flodl_deploy.cli.commands.validate import validate as command
from flodl_deploy.config.credentials import EXAMPLE_TOKEN
from flodl_modules.module_utils.base.findings import Refusal

from .samples import TOKEN, pipeline

WARNED = f"join: {{bin: train, token: {EXAMPLE_TOKEN}}}\ndeploy: {{hosts: {{h1: {{}}}}}}"


def validate(folder, *arguments):
    command = [Path(sys.executable).with_name("fdl-deploy"), "validate", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_a_valid_file_is_summed_up_with_its_warnings_aside(write):
    result = validate(write(WARNED).parent)
    assert result.returncode == 0 and "is valid: the flodl workload" in result.stdout
    assert result.stderr.startswith("warning: ") and "[token-public]" in result.stderr


@pytest.mark.parametrize("setting", ["device: ane", "precision: f64"])
def test_a_setting_that_cannot_be_deployed_exits_2_by_name(write, setting):
    refused = validate(write(pipeline(setting)).parent)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "[not-supported]" in refused.stderr and setting in refused.stderr


def test_strict_fails_on_a_warning_and_not_on_a_notice(write):
    refused = validate(write(WARNED).parent, "--strict")
    assert (refused.returncode, refused.stdout) == (2, "") and "[token-public]" in refused.stderr
    noticed = validate(write(pipeline() + "  seq: 8\n").parent, "--strict")
    assert noticed.returncode == 0 and noticed.stderr.startswith("notice: ")
    assert "org/model over 1 node on 1 host" in noticed.stdout


def test_json_is_the_merged_file_without_its_token(write):
    write(f"cluster: {{controller: {{join: {{token: {TOKEN}}}}}}}", "fdl.ci.yml")
    result = validate(write(pipeline("layers: 12:24")).parent, "--json", "--env", "ci")
    assert json.loads(result.stdout) == {
        "pipeline": {
            "model": "org/model",
            "nodes": [{"ckpt_dir": "/m", "addr": "h1:9100", "layers": "12:24"}],
        },
        "cluster": {"controller": {"join": {"token": "********"}}},
    }


def test_a_wrong_file_exits_2_with_every_fault(write, tmp_path):
    result = validate(tmp_path, "-f", write(pipeline("precison: f32, device: cudaa"), "lab.yml"))
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count("lab.yml:4: ") == 2 and "Traceback" not in result.stderr


def test_an_empty_token_file_fails(write, tmp_path):
    write(pipeline() + "deploy: {token_file: token}")
    write("\n", "token")
    result = validate(tmp_path)
    assert result.returncode == 2 and "[token-empty]" in result.stderr


TORCH = "join: {bin: train.py}\ndeploy: {workload: torch, controller: {host: h1}, hosts: {h1: {}}, %s}"
FLODL = "join: {%s}\ndeploy: {hosts: {h1: {}}, %s}"
SOURCE = "source: {from: 'file:///srv/train', bin: train.py}"


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("{}", "no-hosts", "nothing to deploy"),
        ("deploy: {name: lab}", "no-hosts", "nothing to deploy"),
        (pipeline() + "deploy: {ssh_config: absent}", "file-unreadable", "deploy.ssh_config"),
        (pipeline() + "deploy: {wheels: absent}", "no-wheel", "absent"),
        (pipeline().replace("org/model", "./absent"), "unknown-model", "absent"),
        (pipeline().replace("org/model", "./"), "incomplete-model", "config.json"),
        (TORCH % "requirements: ['torch<2']", "bad-requirement", "torch<2"),
        (TORCH % "requirements: ['tool @ hg+https://example.org/tool']", "bad-requirement", "tool @"),
        ("deploy: {workload: torch, controller: {host: h1}}", "nothing-to-run", "No host trains"),
        (FLODL % ("bin: train.py", ""), "not-supported", "deploy.workload: torch"),
        (FLODL % (SOURCE, ""), "not-supported", "join.source.bin: train.py"),
        (
            FLODL % ("bin: t, libtorch: auto", "libtorch_mirror: ./absent"),
            "libtorch-archive-missing",
            "absent",
        ),
    ],
)
def test_it_refuses_what_a_deploy_would(write, text, code, words):
    with pytest.raises(Refusal) as caught:
        command(write(text))
    assert [(one.code, words in str(one)) for one in caught.value.findings] == [(code, True)]
    assert caught.value.permanent


@pytest.mark.parametrize(
    "text",
    [
        TORCH % "requirements: ['torch>=2', tqdm]",
        TORCH % "requirements: ['tool @ https://example.org/tool.zip']",
        "join: {bin: train.py}\ndeploy: {workload: torch, controller: {host: h1}}",  # with an inventory
        FLODL % ("bin: wrapper.py", "workload: flodl"),
        FLODL % ("bin: t, libtorch: auto", "libtorch_mirror: 'https://example.org/libtorch'"),
        pipeline() + "deploy: {ssh_config: /dev/null}",
    ],
)
def test_strict_passes_their_sound_neighbours(write, capsys, text):
    command(write(text), strict=True)
    assert "is valid" in capsys.readouterr().out
