"""AppArmor's profile of fusermount3, which since Ubuntu 25.04 allows FUSE mounts only in a few folders."""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from ..base import commands
from ..base.files import remove, write_atomically
from ..base.findings import Refusal, refuse
from ..base.looks import read

PATIENCE = 45.0
MARK = "# flodl-deploy"
# After a slash, a star has to match something.
_GLOBS = {"**": "(?:(?<!/)|[^/]).*", "*": "(?:(?<!/)|[^/])[^/]*", "?": "[^/]", "{": "(?:", ",": "|", "}": ")"}


@dataclass(frozen=True)
class FuseProfile:
    """`root` is that of the file system. The profile does not bind root, who mounts without fusermount3."""

    root: Path = Path("/")

    @property
    def file(self) -> Path:
        return self.root / "etc/apparmor.d/fusermount3"

    @property
    def local(self) -> Path:
        """The file that the profile includes for a site's own rules."""
        return self.file.parent / "local/fusermount3"

    @property
    def is_enforced(self) -> bool:
        return read(self.root / "sys/module/apparmor/parameters/enabled").strip() == "Y"

    def forbids(self, point: Path) -> bool:
        """Whether the profile would deny a mount there, on a kernel that enforces it."""
        text = re.sub(r"#.*", "", f"{read(self.file)}\n{read(self.local)}")
        off = any(
            os.path.lexists(self.file.parent / one / self.file.name) for one in ("disable", "force-complain")
        )
        if not self.file.is_file() or off or re.search(r"flags\s*=.*(complain|unconfined)", text):
            return False
        variables = self._variables(text)
        rules = re.findall(r'^\s*mount\b.*?(?:->\s*"?(.+?)"?)?\s*,\s*$', text, re.M)
        return not any(re.fullmatch(_regex(rule or "**", variables), f"{point}/") for rule in rules)

    def require(self, point: Path) -> None:
        if self.is_enforced and self.forbids(point):
            raise self._refusal(point)

    def allow(self, point: Path, *, check: bool) -> list[str]:
        """As root. Returns what had to change, in words."""
        if not self.forbids(point):
            return []
        if "local/fusermount3" not in read(self.file):
            raise self._refusal(point)
        if not check:
            self._rewrite([*read(self.local).splitlines(), *_rules(point)])
        return [f"let AppArmor allow a mount at {point}"]

    def withdraw(self, point: Path) -> None:
        """As root. Remove the lines that `allow` has added."""
        lines = read(self.local).splitlines()
        if set(_rules(point)) & set(lines):
            self._rewrite([line for line in lines if line not in _rules(point)])

    def _rewrite(self, lines: Sequence[str]) -> None:
        before = read(self.local)
        self._write("".join(f"{line}\n" for line in lines))
        if self.is_enforced and self.file.is_file():
            ended = commands.run(["apparmor_parser", "-r", str(self.file)], stall=PATIENCE)
            if not ended.ok:
                self._write(before)  # so that the next run tries again
                fix = f"Mend {self.local}, or choose a data_path under /mnt or in a home."
                raise refuse("mount-failed", f"AppArmor did not load {self.file}.", fix, log=ended.output)

    def _write(self, text: str) -> None:
        if text or "include if exists" not in read(self.file):
            write_atomically(self.local, text, 0o644)
        else:
            remove(self.local)

    def _variables(self, text: str) -> Mapping[str, Sequence[str]]:
        tunables = map(read, filter(os.path.isfile, (self.file.parent / "tunables").rglob("*")))
        values: dict[str, list[str]] = defaultdict(list)
        for name, words in re.findall(r"^@\{(\w+)\}\s*\+?=([^#\n]*)", "\n".join([*tunables, text]), re.M):
            values[name] += [word.strip('"') for word in words.split()]
        return values

    def _refusal(self, point: Path) -> Refusal:
        add = f"printf '%s\\n' {shlex.join(_rules(point))} | sudo tee -a {self.local}"
        fix = (
            "Set deploy.become: true, choose a data_path under /mnt or in a home, or have an admin run: "
            f"{add} && sudo apparmor_parser -r {self.file}"
        )
        cause = f"AppArmor's profile {self.file} allows no FUSE mount at {point}."
        return refuse("needs-root", cause, fix, permanent=True)


def _rules(point: Path) -> list[str]:
    """`?` takes the place of each byte that could mean something to AppArmor."""
    place = re.sub(rb"[^\w/.+ -]", b"?", os.fsencode(point)).decode()
    mount = f'mount fstype=fuse.sshfs options=(nosuid,nodev,ro) -> "{place}/",'
    return [f"{mount} {MARK}", f'umount "{place}/", {MARK}']


def _regex(pattern: str, variables: Mapping[str, Sequence[str]]) -> str:
    """AppArmor's glob as a regular expression. A variable that is not known matches anything."""
    parts = []
    for token in re.findall(r"@\{\w+\}|\*\*|\[[^]]+\]|.", pattern):
        if token.startswith("@{"):
            others = {name: values for name, values in variables.items() if name != token[2:-1]}
            values = (_regex(one, others) for one in variables.get(token[2:-1]) or ["**"])
            parts.append(f"(?:{'|'.join(values)})")
        elif token == "/":
            parts.append("(?:/|(?<=/))")  # a variable's last slash merges with the next
        else:
            parts.append(token if token.startswith("[") else _GLOBS.get(token, re.escape(token)))
    return "".join(parts)
