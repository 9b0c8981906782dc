"""`key`: what an OpenAI client needs to ask the model, and the named keys."""

from __future__ import annotations

import os
import shlex
import ssl
from collections.abc import Callable
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import certifi
import typer
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.proof import client_key, default_api_key

from ...config import Cluster, Controller, own_api_key, own_certificate
from ...records import Records
from ..common import EnvOption, FileOption, JsonOption, note, print_json, print_table
from ..controller import access_record, answering, controller_client, load_deployed, login_of, own_token
from ..token import read_deployed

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


def deployed_secrets(cluster: Cluster, active: Callable[[], Controller]) -> tuple[str | None, str, str]:
    """The token if this machine has not deployed the cluster, its client key, and its HTTPS certificate."""
    from flodl_runtime.links.certificates import https_identity

    assert cluster.controller
    record = access_record(cluster)
    if record.get("key") and record.get("https"):
        return None, record["key"], record["https"]
    if token := own_token(cluster):
        own = own_certificate(cluster)
        chain = own.certificate if own else None
    else:
        token, chain = read_deployed(cluster, active())
    return token, client_key(token), chain or https_identity(token, cluster.controller.names).certificate


def default_key(cluster: Cluster, root: str) -> str:
    """The one last deployed from here, else the one that the file leads to."""
    record = access_record(cluster)
    try:
        return (record.get("api_key") if "key" in record else own_api_key(cluster)) or default_api_key(root)
    except Refusal as refusal:
        found = refusal.findings[0]
        fix = (
            "Get a key of your own with `fdl-deploy key NAME`."
            if found.code != "api-key-invalid"
            else found.fix
        )
        raise refuse(found.code, found.cause, fix, permanent=True) from None


class Urls(NamedTuple):
    """Where clients reach one controller."""

    plain: str
    secure: str
    tunnel: str | None  # an ssh command that forwards its port
    hidden: bool  # it listens on another host's loopback or private network, so the URLs are the tunnel's

    @classmethod
    def of(cls, cluster: Cluster, controller: Controller, chain: str) -> Urls:
        ssh = login_of(cluster, controller)["ssh"]
        near = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(controller.bind)
        forward = f"{controller.port}:{join_address(near or controller.bind, controller.port)}"
        tunnel = None if ssh is None else shlex.join(["ssh", "-N", "-L", forward, *ssh])
        hidden = tunnel is not None and near is None
        plain = f"http://localhost:{controller.port}" if hidden else controller.url
        host = "localhost" if hidden else name_in(chain, controller.inside)
        return cls(plain, f"https://{join_address(host, controller.port)}", tunnel, hidden)

    def to_json(self) -> dict[str, str | None]:
        places = {"base_url": f"{self.plain}/v1", "https_url": f"{self.secure}/v1"}
        return {**places, "dashboard": f"{self.plain}/", "tunnel": self.tunnel}


def revoke_at_each(cluster: Cluster, name: str | None) -> dict[str, Any]:
    """Two controllers that are cut off from each other may both serve, so each is told."""
    assert cluster.controller
    replies, missed = [], {}
    for controller in cluster.controller.each:
        try:
            with controller_client(cluster, asks=True, at=controller) as client:
                replies.append(client.keys("DELETE", name))
        except Refusal as refusal:
            missed[controller.host] = refusal
    if not replies:
        raise next(iter(missed.values()))
    for host, why in missed.items():
        note(
            f"warning: if {host} serves, the key holds there until it hears of this. {why.findings[0].cause}"
        )
    return replies[0]


def print_names(keys: list[dict[str, Any]]) -> None:
    rows = [
        (
            one["name"],
            f"{datetime.fromtimestamp(one['issued']):%Y-%m-%d %H:%M}",
            "revoked" if one["revoked"] else "valid",
        )
        for one in keys
    ]
    print_table([("NAME", "ISSUED", "STATE"), *rows])


def key(
    name: Annotated[
        str | None, typer.Argument(help="A person or a program. Its key is issued if it has none.")
    ] = None,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    export: Annotated[
        bool, typer.Option("--export", help="Set up the openai client for HTTPS, through a shell's eval.")
    ] = False,
    revoke: Annotated[bool, typer.Option("--revoke", help="Refuse NAME's key from now on.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List the named keys.")] = False,
) -> None:
    """Print an API key, and say where the API and the dashboard are."""
    if (revoke and (name is None or export)) or (listing and (name is not None or export or revoke)):
        raise typer.BadParameter("Use `key [NAME] [--export]`, `key NAME --revoke` or `key --list`.")
    if export and json_output:
        raise typer.BadParameter("--export and --json exclude each other.")
    cluster = load_deployed(file, env)
    controller = cluster.controller
    if not cluster.traits.serves or controller is None:
        cause = f"{cluster.path} serves no model, so it has no API."
        raise refuse("no-controller", cause, "Pass a file with a pipeline.", permanent=True)
    if revoke:
        reply = revoke_at_each(cluster, name)
        note(f"The key {name} is revoked. Answers that are under way will finish.")
        if json_output:
            print_json(reply)
        return
    if listing:
        with controller_client(cluster, asks=True) as client:
            reply = client.keys("GET")
        if json_output:
            print_json(reply)
        else:
            print_names(reply["keys"])
        return
    active = cache(lambda: answering(cluster))  # it asks both controllers, and one may be slow to fail
    token, root, chain = deployed_secrets(cluster, active)
    if name is None:
        secret = default_key(cluster, root)
    else:
        with controller_client(cluster, asks=True, token=token, at=active()) as client:
            reply = client.keys("PUT", name)
        secret = reply["key"]
        if reply["changed"]:
            note(f"Issued the key {name}.")
    bundle = Records.of(cluster).folder / "trusted.pem"
    write_bundle(bundle, chain)
    first = Urls.of(cluster, active() if export else controller, chain)
    standby = Urls.of(cluster, controller.standby, chain) if controller.standby else None
    if json_output:
        second = {"standby": standby.to_json()} if standby else {}
        print_json({"key": secret, **first.to_json(), "ca_file": str(bundle), **second})
        return
    url, secure, tunnel, hidden = first
    if export:
        # A certificate of the user's names the controller, and not the near end of a tunnel.
        base = url if hidden and cluster.certificate else secure
        values = {"OPENAI_BASE_URL": f"{base}/v1", "OPENAI_API_KEY": secret}
        values |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(bundle))
        print("export", *(f"{variable}={shlex.quote(value)}" for variable, value in values.items()))
    else:
        print(secret, flush=True)
        note(f"API:       {secure}/v1\nDashboard: {secure}/\nTrust:     {bundle}")
        if standby:
            note(f"Standby:   {standby.secure}/v1 answers the same, also when the first host is down.")
        note(f"From a private address, {url}/ works too.")
    if hidden:
        note(f"First forward the port: {tunnel}")
    elif tunnel and not export:
        note(f"Through SSH, as http://localhost:{controller.port}: {tunnel}")
