"""`key`: what an OpenAI client needs to ask the model."""

from __future__ import annotations

import os
import shlex
import ssl
from pathlib import Path
from typing import Annotated

import certifi
import typer
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.findings import refuse

from ...records import Records
from ..common import EnvOption, FileOption, JsonOption, note, print_json
from ..controller import access_record, api_key, https_certificate, load_deployed

_MARK = "\n# Added by fdl-deploy key\n"
_ADDRESSES = (x509.DNSName, x509.IPAddress)


def write_bundle(file: Path, chain: str) -> None:
    """The roots that this shell trusts, then the chain's own, as SSL_CERT_FILE replaces a program's roots."""
    usual = Path(ssl.get_default_verify_paths().cafile or certifi.where())  # SSL_CERT_FILE, if that is set
    roots = os.fsdecode(usual.read_bytes()).partition(_MARK)[0]
    own = [one for one in x509.load_pem_x509_certificates(chain.encode()) if one.issuer == one.subject]
    text = roots + _MARK + "".join(one.public_bytes(Encoding.PEM).decode() for one in own)
    write_atomically(file, os.fsencode(text), 0o644)


def name_in(chain: str, preferred: str) -> str:
    """A name that the certificate is valid for: `preferred`, unless it lists only others."""
    leaf = x509.load_pem_x509_certificates(chain.encode())[0]
    lists = [one.value for one in leaf.extensions if isinstance(one.value, x509.SubjectAlternativeName)]
    names = [str(name.value).lower() for names in lists for name in names if isinstance(name, _ADDRESSES)]
    if {preferred.lower(), f"*.{preferred.lower().partition('.')[2]}"} & set(names):
        return preferred
    return next((name for name in names if not name.startswith("*")), preferred)


def key(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    export: Annotated[
        bool, typer.Option("--export", help="Set up the openai client for HTTPS, through a shell's eval.")
    ] = False,
) -> None:
    """Print the API key, and say where the API and the dashboard are."""
    if export and json_output:
        raise typer.BadParameter("--export and --json exclude each other.")
    cluster = load_deployed(file, env)
    controller = cluster.controller
    if cluster.workload != "pipeline" or controller is None:
        cause = f"{cluster.path} serves no model, so it has no API."
        raise refuse("no-controller", cause, "Pass a file with a pipeline.", permanent=True)
    secret, ssh = api_key(cluster), access_record(cluster)["ssh"]
    near = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(controller.bind)
    forward = f"{controller.port}:{join_address(near or controller.bind, controller.port)}"
    tunnel = None if ssh is None else shlex.join(["ssh", "-N", "-L", forward, *ssh])
    hidden = tunnel is not None and near is None  # it listens on another host's loopback or private network
    forwarded = f"http://localhost:{controller.port}"
    url = forwarded if hidden else controller.url
    chain, bundle = https_certificate(cluster), Records.of(cluster).folder / "trusted.pem"
    write_bundle(bundle, chain)
    name = "localhost" if hidden else name_in(chain, controller.inside)
    secure = f"https://{join_address(name, controller.port)}"
    if json_output:
        places = {"base_url": f"{url}/v1", "https_url": f"{secure}/v1", "dashboard": f"{url}/"}
        print_json({"key": secret, **places, "ca_file": str(bundle), "tunnel": tunnel})
        return
    if export:
        # A certificate of the user's names the controller, and not the near end of a tunnel.
        base = url if hidden and cluster.certificate else secure
        values = {"OPENAI_BASE_URL": f"{base}/v1", "OPENAI_API_KEY": secret}
        values |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(bundle))
        print("export", *(f"{variable}={shlex.quote(value)}" for variable, value in values.items()))
    else:
        print(secret, flush=True)
        note(f"API:       {secure}/v1\nDashboard: {secure}/\nTrust:     {bundle}")
        note(f"From a private address, {url}/ works too.")
    if hidden:
        note(f"First forward the port: {tunnel}")
    elif tunnel and not export:
        note(f"Through SSH, as {forwarded}: {tunnel}")
