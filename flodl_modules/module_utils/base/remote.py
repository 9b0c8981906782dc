"""Parses the address of a folder or a login on another machine, and builds the ssh options to reach it.

Each parser raises ValueError, with a hint where it has one.
"""

from __future__ import annotations

import ipaddress
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Literal, Sequence, TypeVar
from urllib.parse import unquote

ATTEMPTS = 6  # over about 15 s
T = TypeVar("T")
Purpose = Literal["tunnel", "data", "source"]

_NAME = re.compile(r"\w[\w.+-]{0,252}")
_USER = re.compile(r"[^-\s:/][^\s:/]*")
_TARGET = re.compile(r"(?P<login>(?:[^/@]*@)?(?:\[[^\]]*\]|[^:/]*)(?::[0-9]+)?):?(?P<path>/.*)")
_OPTION = re.compile(r"^\s*(\w+)(?:\s*=\s*|\s+)")
_UNATTENDED = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=15", "ServerAliveCountMax=3")
# A shared connection would carry another key's forced command, and end with another program.
_UNSHARED = "ControlPath=none"
_DEFAULT_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")


@dataclass(frozen=True)
class Remote:
    host: str  # a name or an IP, without brackets
    user: str | None = None
    port: int | None = None
    path: str = ""  # absolute; empty for a login alone

    @classmethod
    def parse(cls, target: str) -> Remote:
        """floDl's <target>: [user@]host[:port][:]/abs/path."""
        found = _TARGET.fullmatch(target)
        if not found or not found["path"].strip("/") or not target.isprintable():
            raise ValueError
        login = parse_ssh(found["login"])
        return cls(login["target"], login.get("user"), login.get("port"), found["path"])

    @classmethod
    def of_url(cls, url: str) -> Remote | None:
        """What an sshfs://, rsync:// or git+ssh:// URL names. None for any other, which uses no ssh."""
        scheme, _, rest = url.partition("://")
        if scheme == "git+ssh":
            return cls.parse(unquote(rest.rpartition("#")[0] or rest))
        return cls.parse(rest) if scheme in ("sshfs", "rsync") else None

    @property
    def login(self) -> str:
        """[user@]host, as ssh takes it. The port goes in an option."""
        return f"{self.user}@{self.host}" if self.user else self.host

    @property
    def spec(self) -> str:
        """[user@]host:/path, as sshfs and rsync take it. The port goes in an option."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.user}@{host}:{self.path}" if self.user else f"{host}:{self.path}"

    def ssh(self, options: Sequence[str]) -> list[str]:
        """`ssh` with these options and this port, up to where the login goes."""
        every = [*options, *([f"Port={self.port}"] if self.port else [])]
        return ["ssh", *(word for option in every for word in ("-o", option))]

    def rsync_shell(self, options: Sequence[str]) -> str:
        """The same for `rsync -e`, which splits it itself and knows no backslash."""
        return " ".join("'" + word.replace("'", "''") + "'" for word in self.ssh(options))


def key_file(keys: Path, purpose: Purpose) -> Path:
    return keys / purpose


def farm_key_file(keys: Path) -> Path:
    """The copy of a farm's key that a deploy has sent. It is used in place of the recipe's identity_file."""
    return keys / "farm"


def known_hosts_file(keys: Path) -> Path:
    return keys / "known_hosts"


def ssh_options(
    keys: Path | None,
    purpose: Purpose,
    identity_file: str | None,
    options: Sequence[str],
    *,
    awaited: bool = False,
) -> list[str]:
    """`Key=Value` options, each for one `-o`. The user's come first: ssh keeps the first value that it sees.

    Call it as the user who runs ssh. Where `keys` holds nothing, that user's own set-up applies.
    With `awaited`, the options are those for the time when it holds the key and known_hosts.
    """
    chosen = [_OPTION.sub(r"\1=", option, count=1) for option in options]
    if identity_file and keys and os.path.exists(farm_key_file(keys)):
        identity_file = str(farm_key_file(keys))
    if identity_file:
        path = identity_file if identity_file.startswith("~") else os.path.abspath(identity_file)
        chosen.append(f"IdentityFile={_quoted(path)}")
    elif keys and (awaited or os.path.exists(key_file(keys, purpose))):
        # Naming one key stops ssh from trying its default ones, which a far end may know instead.
        defaults = [name for name in _DEFAULT_KEYS if os.path.exists(os.path.expanduser(name))]
        chosen += [f"IdentityFile={_quoted(str(key))}" for key in (key_file(keys, purpose), *defaults)]
        chosen += ["IdentitiesOnly=yes", "IdentityAgent=none"]
    if keys and (awaited or os.path.exists(known_hosts_file(keys))):
        ours = _quoted(str(known_hosts_file(keys)))
        chosen += [f"UserKnownHostsFile={ours} ~/.ssh/known_hosts", "UpdateHostKeys=no", "CheckHostIP=no"]
    return [*chosen, *_UNATTENDED, _UNSHARED]


def _quoted(path: str) -> str:
    """A path in which ssh splits nothing and expands only a leading `~`."""
    text = path.replace("%", "%%")
    return text if re.fullmatch(r"[\w%~/.+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def retry_dropped_login(attempt: Callable[[], T], complaint: Callable[[T], str | None]) -> T:
    """Retry a login that a busy sshd drops (MaxStartups). `complaint` finds ssh's error in an outcome."""
    for number in range(1, ATTEMPTS):
        outcome = attempt()
        if "_exchange_identification" not in (complaint(outcome) or ""):
            return outcome
        time.sleep(number * (0.5 + os.urandom(1)[0] / 255))  # an idle agent does not load `random`
    return attempt()


def parse_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def parse_host(text: str) -> str:
    """A name or an IP address, without brackets."""
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if ":" in bare or bare != text:
        address, _, zone = bare.partition("%")
        if parse_ip(address) and ":" in address and (bare == address or _NAME.fullmatch(zone)):
            return bare
    elif _NAME.fullmatch(text) and ".." not in text:
        if not re.fullmatch(r"[0-9]+(\.[0-9]+){3}", text) or parse_ip(text):
            return text
        raise ValueError("Each part of an IPv4 address runs from 0 to 255, with no leading zero. ")
    raise ValueError


def parse_endpoint(text: str) -> tuple[str, int | None]:
    """host, host:port, [IPv6]:port, or an IPv6 address alone."""
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]") or (":" in host and not host.endswith("]")):
        return parse_host(text), None
    if not re.fullmatch(r"[0-9]{1,5}", port.strip()) or not 0 < int(port) < 65536:
        raise ValueError
    return parse_host(host.strip()), int(port)


def parse_ssh(text: str) -> dict[str, Any]:
    """[user@]host[:port] as the keys of floDl's ssh map."""
    user, at, rest = re.sub("^ssh://", "", text).rpartition("@")
    if at and not (_USER.fullmatch(user) and user.isprintable()):
        raise ValueError
    target, port = parse_endpoint(rest)
    return {key: value for key, value in {"target": target, "user": user, "port": port}.items() if value}
