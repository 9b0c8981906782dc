"""What the tests of images on hosts share."""

import os
import re
import sys
from pathlib import Path

from tests.bed.process import PATIENCE, BedError, wait_until
from tests.deploy.project import REPO

TOKEN = "7c1e5a90b3d24f68a1c7e9035b8d6f42"
UNIT = "flodl-default-image"
INPUTS = "/etc/flodl/default"
# What lets a test host run fdl-deploy itself.
CONTROL_NODE = {
    path: path for path in (REPO, sys.prefix, sys.base_prefix) if not str(path).startswith("/usr")
}


def journal(host):
    return host.run(f"journalctl -b -q -o cat -u {UNIT}").stdout


def await_line(host, pattern, timeout=PATIENCE):
    """The first match in what the clone's agent has said since its boot."""
    follow = f"timeout {timeout} journalctl -b -q -o cat -n all -f -u {UNIT}"
    host.run(f'grep -qE -- "$(cat)" < <({follow})', input=pattern, check=False, timeout=timeout + 30)
    found = re.search(pattern, journal(host))
    assert found, journal(host)
    return found


def eventually(condition, what, hosts):
    try:
        wait_until(condition, what)
    except BedError as error:
        raise AssertionError("\n".join([str(error), *(journal(host)[-3000:] for host in hosts)])) from None


def secrets_on(disk, *tokens):
    """The files of a saved disk that hold one of the tokens, or a private key."""
    key = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----\s+[A-Za-z0-9+/]{60}")
    found = []
    for parent, _, names in os.walk(disk.folder):
        for file in (Path(parent, name) for name in names):
            if not file.is_symlink() and file.is_file():
                data = file.read_bytes()
                if any(token.encode() in data for token in tokens) or key.search(data):
                    found.append(str(file.relative_to(disk.folder)))
    return found
