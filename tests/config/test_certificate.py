"""The HTTPS certificate, from the file to `fdl-deploy key --export`."""

import json
import shlex
import ssl
import subprocess

import pytest
from ansible.parsing.vault import VaultLib, VaultSecret

from flodl_deploy.config import certificate_digest, certificate_findings, own_certificate
from flodl_deploy.records import Records
from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.links import certificates

from .test_api_key import PIPELINE, TOKEN, key, own_home  # noqa: F401 - a fixture

OWN = PIPELINE + "deploy: {token_file: token, tls_cert_file: cert, tls_key_file: key}"


@pytest.fixture
def made(tmp_path, write):
    """A certificate and its key, as openssl makes them."""
    write(TOKEN, "token")
    files = write("", "cert"), write("", "key")
    names = ["-subj", "/CN=llm", "-addext", "subjectAltName=DNS:*.example.org,DNS:llm.example.org"]
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-out",
        files[0],
        "-keyout",
        files[1],
    ]
    subprocess.run([*command, *names], check=True, capture_output=True)
    return files


def exported(cluster):
    return dict(word.split("=", 1) for word in shlex.split(key(cluster, "--export"))[1:])


def test_the_export_adds_one_certificate_to_those_that_the_shell_trusts(load, write, monkeypatch):
    theirs = certificates.https_identity("elsewhere", ["example.org"]).certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(write(theirs, "roots")))
    for token in ("0" * 32, TOKEN):  # the first is trusted no longer
        write(token, "token")
        cluster = load(PIPELINE + "deploy: {token_file: token}")
        monkeypatch.setenv("SSL_CERT_FILE", bundle := exported(cluster)["SSL_CERT_FILE"])

    assert ssl.create_default_context(cafile=bundle).cert_store_stats() == {"x509": 2, "crl": 0, "x509_ca": 0}
    with open(bundle) as stream:
        text = stream.read()
    assert theirs in text and certificates.https_identity(TOKEN, cluster.controller.names).certificate in text


def test_the_users_certificate_gives_the_name_to_dial_and_its_renewal_is_seen(load, made):
    cluster = load(OWN)
    assert exported(cluster)["OPENAI_BASE_URL"] == "https://llm.example.org:1337/v1"
    before = certificate_digest(cluster)
    made[0].write_text(certificates.https_identity(TOKEN, ["h1"]).certificate)
    assert certificate_digest(cluster) != before


def test_a_key_may_lie_in_a_vault_and_a_file_may_come_from_windows(load, made):
    vault, secret = VaultLib([("default", VaultSecret(b"password"))]), made[1].read_text()
    made[1].write_bytes(vault.encrypt(secret))
    made[0].write_bytes(b"\xef\xbb\xbf" + made[0].read_bytes().replace(b"\n", b"\r\n"))
    cluster = load(OWN)
    assert [(one.code, one.severity) for one in certificate_findings(cluster)] == [
        ("certificate-locked", "notice")
    ]
    assert own_certificate(cluster, lambda text: vault.decrypt(text).decode()).key == secret


@pytest.mark.parametrize(
    ("index", "text", "cause"),
    [
        (0, "nonsense", "no PEM certificate"),
        (0, "x" * 40_000, "larger than"),
        (0, None, "cannot be read"),
        (1, certificates.https_identity(TOKEN, ["h1"]).key, "not that certificate's key"),
    ],
    ids=range(4),
)
def test_an_unfit_pair_is_refused_by_its_cause(load, made, index, text, cause):
    made[index].write_text(text) if text else made[index].unlink()
    with pytest.raises(Refusal, match=f"deploy.tls_.*{cause}.*certificate-invalid"):
        own_certificate(load(OWN))


def test_an_expired_certificate_is_refused(load, made, monkeypatch):
    began = certificates._VALID[0]
    monkeypatch.setattr(certificates, "_VALID", (began, began.replace(year=2001)))
    made[0].write_text(certificates.https_identity(TOKEN, ["h1"]).certificate)
    with pytest.raises(Refusal, match="expired on 2001-01-01"):
        own_certificate(load(OWN))


def test_one_setting_without_the_other_is_an_error(errors):
    assert [found.code for found in errors(PIPELINE + "deploy: {tls_key_file: key}")] == ["missing-key"]


def test_a_record_from_before_tls_still_gives_the_key_and_a_certificate(load):
    records = Records.of(cluster := load(PIPELINE))
    records.keep_token(TOKEN)
    old = {"format": 1, "ssh": None, "python": "python3", "key": "k", "api_key": "the-key-last-deployed"}
    (records.folder / "access.json").write_text(json.dumps(old))
    assert exported(cluster)["OPENAI_API_KEY"] == "the-key-last-deployed"
