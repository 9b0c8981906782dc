"""A test host's files, and how they may differ after a purge, as the manual lists it."""

import re
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from tests.deploy.project import REPO

# Each file of the disk and of a shared home. Times tell of a rewrite, which need not change the size.
# systemd names its services' private folders anew at each boot.
_LIST = r"""find / /home/op -xdev -name 'systemd-private-*' -prune \
    -o \( -type d -printf '%p\t%y %m %U:%G\0' \) \
    -o -printf '%p\t%y %m %U:%G %s %T@ %l\0' 2>/dev/null; true"""


def snapshot(host):
    return dict(entry.rsplit("\t", 1) for entry in host.run(_LIST).stdout.split("\0")[:-1])


def documented():
    """The patterns in the manual's table of what stays."""
    table = (REPO / "docs/operate.md").read_text().partition("| Stays | Where |")[2].partition("\n\n")[0]
    patterns = re.findall(r"`([^`]+)`", " ".join(row.split("|")[2] for row in table.strip().splitlines()))
    patterns = [pattern.replace("HOME", "*") for pattern in patterns]
    return [re.sub("^~", home, pattern) for pattern in patterns for home in ("/root", "/home/op")]


def undocumented(host, before, own=()):
    """What differs from `before`, but for the test's `own` paths, the manual's, and the folders to them."""
    after, patterns = snapshot(host), [*documented(), *own]
    differing = {path for path in {*before, *after} if before.get(path) != after.get(path)}

    def is_listed(path):
        if path.startswith("/var/lib/systemd/linger/"):
            return False
        return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*") for pattern in patterns)

    listed = set(filter(is_listed, differing))
    folders = {str(parent) for path in listed for parent in PurePosixPath(path).parents} - set(before)
    return sorted(differing - listed - folders)
