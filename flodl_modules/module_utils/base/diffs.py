"""Text for users: URLs without their secrets, the diffs that `--diff` prints, and short lists."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Dict, Sequence

Diff = Dict[str, str]

MASK = "********"
SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?)(_|$)", re.IGNORECASE)
LIMIT = 64_000  # bytes of a file that are shown
NAMED = 3  # files that a step names
# These are compiled on first use, as most processes meet no URL.
_LOGIN = (
    r"(?<=://)(?![^/:@\s]*\?)(?:(?:(?![\"'],)[^/\s]){1,4096}"  # up to the last @ before the path
    r"|[^/:@\[\s]+:(?![0-9]*/|\$)[^:@\"'\s]+)(?=@)"  # or with a / in the password, which no port can be
)
_QUERY = r'(?<![^\s"?#])([^\s"?#]+)\?([^\s"#]*[^\s"#\'.,:;)>`])'
_CONDA_TOKEN = r"(://[^/\s]+/t/)(?!\$)[^/\s]+(?=/)"
_BY_VARIABLE = r"\$\{\w+\}"
_OVER_SSH = ("ssh://", "sshfs://", "rsync://")
_VARIABLES = re.compile(
    r"^([ \t#;]*(?:Environment|SetCredential\w*)[ \t]*=[ \t\"']*\w*[=:]?)(?:.*\\\n)*.*", re.M
)


def hide_url_secrets(text: str, *, only_logins: bool = False) -> str:
    """Masks the login and the query's values of each URL in the text, and the token of a conda channel.

    SSH's user stays, and so does a secret that is written as `${NAME}`.
    """

    def login(found: re.Match[str]) -> str:
        is_user = ":" not in found[0] and found.string.endswith(_OVER_SSH, 0, found.start())
        return found[0] if is_user or re.fullmatch(rf"([^:]*:)?{_BY_VARIABLE}:?", found[0]) else MASK

    def field(text: str) -> str:
        name, equals, value = text.partition("=")
        if not value.strip("="):  # it has no name, and may end in base64's padding
            name, equals, value = "", "", text
        return name + equals + (value if re.fullmatch(_BY_VARIABLE, value) else MASK)

    def query(found: re.Match[str]) -> str:
        if "://" in found[1] or re.match(r"[\w.%-]+=", found[2]):  # pip and urllib also quote a path alone
            return f"{found[1]}?{'&'.join(map(field, found[2].split('&')))}"
        return found[0]

    if "://" in text:
        text = re.sub(_LOGIN, login, text)
        text = text if only_logins else re.sub(_CONDA_TOKEN, rf"\1{MASK}", text)
    return re.sub(_QUERY, query, text) if "?" in text and not only_logins else text


def text_of(file: Path) -> str:
    """Empty where there is no such file."""
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return stream.read(LIMIT).decode(errors="replace")


def diff_of(name: str, before: str, after: str) -> list[Diff]:
    """One diff, or none. Whoever edited a unit may have put a secret in its variables."""
    if before == after:
        return []
    before, after = (hide_url_secrets(_VARIABLES.sub(rf"\1{MASK}", text)) for text in (before, after))
    return [{"before_header": name, "after_header": name, "before": before, "after": after}]


def escaped(text: str) -> str:
    """With each character that could steer a terminal written as Python escapes it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def some(faults: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = [f"and {len(faults) - NAMED} more"] if len(faults) > NAMED else []
    return ", ".join([*faults[:NAMED], *more])
