"""The API key, from the file to `fdl-deploy key`."""

import json

import pytest
from ansible.parsing.vault import VaultLib, VaultSecret
from typer.testing import CliRunner

from flodl_deploy.config import api_key_findings, own_api_key
from flodl_deploy.main import make_app
from flodl_deploy.records import Records
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import client_key, default_api_key
from flodl_runtime.links.certificates import https_identity

TOKEN = "f00d" * 8
OWN = "it's-my-very-own-$key"
PIPELINE = "pipeline: {model: a/b, nodes: [{addr: '127.0.0.1:9100', ckpt_dir: m}]}\n"


def key(cluster, *flags):
    return (
        CliRunner()
        .invoke(make_app(), ["key", "-f", str(cluster.path), *flags], catch_exceptions=False)
        .stdout
    )


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "flodl"))


def test_the_default_key_follows_from_the_token(load, write):
    write(TOKEN, "token")
    cluster = load(PIPELINE + "deploy: {token_file: token}")
    assert key(cluster) == default_api_key(client_key(TOKEN)) + "\n"


def test_without_a_token_or_a_deploy_there_is_no_key(load):
    with pytest.raises(Refusal, match="no-key"):
        key(load(PIPELINE))


def test_a_key_of_ones_own_is_quoted_for_the_shell(load, write, monkeypatch):
    monkeypatch.setenv("MINE", OWN + "\n")
    write(TOKEN, "token")
    cluster = load(PIPELINE + "deploy: {api_key_env: MINE, port: 8000, token_file: token}")
    assert key(cluster, "--export").startswith(
        "export OPENAI_BASE_URL=https://127.0.0.1:8000/v1 OPENAI_API_KEY='it'\"'\"'s-my-very-own-$key' "
    )


def test_a_key_in_a_vault_is_printed_from_the_last_deploy_with_the_way_there(load, write):
    vault = VaultLib([("default", VaultSecret(b"password"))])
    write(vault.encrypt(OWN), "key")
    cluster = load(PIPELINE + "deploy: {api_key_file: key}")
    assert [(found.code, found.severity) for found in api_key_findings(cluster)] == [
        ("api-key-locked", "notice")
    ]
    opened = own_api_key(cluster, TOKEN, lambda text: vault.decrypt(text).decode())

    Records.of(cluster).keep_access(
        ["-l", "op", "--", "h1"], "python3", TOKEN, opened, https_identity(TOKEN, ["h1"]).certificate
    )

    printed = json.loads(key(cluster, "--json"))
    assert (printed["key"], printed["tunnel"]) == (OWN, "ssh -N -L 1337:127.0.0.1:1337 -l op -- h1")
    assert printed["base_url"] == "http://localhost:1337/v1"  # h1 listens on its own loopback


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (None, "missing"),
        ("", "invalid"),
        ("too-short", "invalid"),
        (f"{OWN} x", "invalid"),
        (TOKEN, "invalid"),
    ],
)
def test_an_unfit_key_is_refused_without_being_shown(load, write, text, code):
    if text is not None:
        write(text, "key")
    with pytest.raises(Refusal, match=f"deploy.api_key_file .*api-key-{code}") as caught:
        own_api_key(load(PIPELINE + "deploy: {api_key_file: key}"), TOKEN)
    assert not text or text not in str(caught.value)


def test_two_sources_conflict_and_a_file_without_a_model_has_no_use_for_one(load, errors):
    assert [found.code for found in errors(PIPELINE + "deploy: {api_key_file: a, api_key_env: B}")] == [
        "conflict"
    ]
    assert "no-effect" in [found.code for found in load("deploy: {api_key_env: B, hosts: {h1: {}}}").notices]
