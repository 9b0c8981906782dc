import textwrap
import traceback

import pytest
from ansible.parsing.vault import VaultLib, VaultSecret

from flodl_deploy.config import check_token, declared_token, token_findings
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.plugin_utils.cluster_token import cluster_token

from .samples import OTHER_TOKEN, TOKEN, codes, launcher, pipeline


def vault(password):
    return VaultLib([("default", VaultSecret(password))])


def opener(password):
    return lambda text: vault(password).decrypt(text).decode()


SEALED = vault(b"right").encrypt(TOKEN + "\n").decode()
INLINE = "!vault |\n" + textwrap.indent(SEALED, " " * 10)


def refusal(cluster, decrypt=None):
    with pytest.raises(Refusal) as caught:
        declared_token(cluster, decrypt)
    assert caught.value.permanent
    return caught.value


def test_a_file_that_names_no_token_has_none(load):
    assert declared_token(load(pipeline())) is None


@pytest.mark.parametrize("token", [TOKEN, "0" * 31 + "7", "1" * 29 + "e10", f"' {TOKEN.upper()} '"])
def test_a_token_in_the_file_is_read_as_typed(load, token):
    assert declared_token(load(launcher(f"token: {token}"))) == token.strip("' ").lower()


def test_a_variable_is_read_only_when_asked_for(load, monkeypatch):
    cluster = load("deploy: {token_env: LAB_TOKEN}")
    assert codes(refusal(cluster).findings) == ["token-missing"]
    monkeypatch.setenv("LAB_TOKEN", " ")
    assert codes(refusal(cluster).findings) == ["token-empty"]
    monkeypatch.setenv("LAB_TOKEN", TOKEN)
    assert declared_token(cluster) == TOKEN


@pytest.mark.parametrize(
    "content", [TOKEN + "\r\n", (TOKEN + "\n").encode("utf-16"), SEALED, INLINE], ids=range(4)
)
def test_a_token_file_may_be_plain_or_encrypted(write, load, content):
    write(content, "secrets/token")
    assert declared_token(load("deploy: {token_file: secrets/token}"), opener(b"right")) == TOKEN


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (None, "token-missing"),
        ("\n", "token-empty"),
        (TOKEN[1:], "token-invalid"),
        (b"\xff", "token-invalid"),
    ],
)
def test_a_bad_token_file_is_an_error(write, load, content, code):
    if content is not None:
        write(content, "token")
    error = refusal(load("deploy: {token_file: token}"))
    assert codes(error.findings) == [code] and TOKEN[1:] not in str(error)


def test_a_vault_value_needs_its_password(load):
    cluster = load(f"join:\n  bin: b\n  token: {INLINE}")
    assert declared_token(cluster, opener(b"right")) == TOKEN
    assert (
        codes(refusal(cluster).findings + refusal(cluster, opener(b"wrong")).findings) == ["token-locked"] * 2
    )
    assert [finding.severity for finding in token_findings(cluster)] == ["notice"]


def test_sources_must_agree(load, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", OTHER_TOKEN)
    error = refusal(load(launcher(f"token: {TOKEN}") + "deploy: {token_env: LAB_TOKEN}"))
    assert codes(error.findings) == ["token-mismatch"]
    assert TOKEN not in str(error) and OTHER_TOKEN not in str(error)


@pytest.mark.parametrize(
    "text", ["join:\n  bin: b\n  token:", "join: {bin: b, token: ''}", "deploy: {token_env: }"]
)
@pytest.mark.parametrize("base", ["{}", f"join: {{bin: b, token: {TOKEN}}}\ndeploy: {{token_env: A}}"])
def test_an_empty_token_never_opens_admission(write, errors, text, base):
    write(base, "fdl.yml")
    assert codes(errors(text)) == ["token-empty"]


def test_an_overlay_may_delete_a_token_on_purpose(write, load):
    write(f"join: {{bin: b, token: {TOKEN}}}", "fdl.yml")
    assert declared_token(load("join: {token: ~}")) is None


def test_the_public_example_draws_a_warning_from_any_source(write, load):
    write("0123456789ABCDEF" * 2, "token")
    assert codes(token_findings(load("deploy: {token_file: token}"))) == ["token-public"]


def test_the_public_example_secures_no_controller_of_ours(write, load):
    write("0123456789ABCDEF" * 2, "token")
    cluster = load("join: {bin: b}\ndeploy: {token_file: token, workload: torch, hosts: {a: {}}}")
    with pytest.raises(Refusal, match="token-public"):
        cluster_token(cluster, {"hostvars": {}}, None)


def test_a_loaded_cluster_shows_no_secret(load):
    text = launcher(f"token: {TOKEN}") + f"join: {{bin: b, token: {TOKEN}}}\n"
    text += f"commands: {{go: {{run: fdl start --token {TOKEN}}}}}\n"
    cluster = load(
        text + f"deploy: {{env: {{HF_TOKEN: hush, COPY: {TOKEN}, A: b}}, index: 'https://u:hush@h/s'}}"
    )
    assert TOKEN not in repr(cluster) + repr(cluster.join.given) and "hush" not in repr(cluster.merged)
    assert cluster.merged["deploy"]["env"] == {"HF_TOKEN": "********", "COPY": "********", "A": "b"}
    assert (cluster.hosts[0].env["HF_TOKEN"], cluster.supply.index) == ("hush", ("https://u:hush@h/s",))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yml", "join: {token: @@0}"),
        ("c.yml", "join: {token: [@@]}"),
        ("c.yml", "join: {tokn: @@}"),
        ("c.yml", "join: {token:@@}"),
        ("c.yml", "join:\n  token=@@"),
        ("c.yml", "join:\n  token: '@@\n"),
        ("c.yml", "join:\n  token: *@@\n"),
        ("c.yml", "join: [{token: @@}]"),
        ("c.yml", "deploy: {token_env: @@}"),
        ("c.yml", "deploy: {token_file: @@}"),
        ("c.json", '{"join": {"token": @@}}'),
        ("c.toml", "token = @@"),
    ],
)
def test_no_error_quotes_the_token(load, name, text):
    with pytest.raises(Refusal) as caught:
        load(text.replace("@@", TOKEN), name)
    assert TOKEN[:12] not in "".join(traceback.format_exception(caught.value))


def test_an_inventory_token_is_checked_alike():
    assert check_token(f" {TOKEN.upper()}\n", "flodl_token") == TOKEN
    with pytest.raises(Refusal, match="flodl_token is not 32 hex digits: it has 31 characters"):
        check_token(TOKEN[1:], "flodl_token")
