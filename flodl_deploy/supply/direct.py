"""Requirements that name a package by URL. The control node makes a wheel of each, so hosts need no git."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from flodl_modules.module_utils.base.diffs import hide_url_secrets
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.script.requirements import bad_requirement

from .target import Target
from .wheels import UNPACK_WAIT, Unavailable, run_pip

_LINE = re.compile(
    r"(?:(?:-e|--editable)[\s=]*)?(?:(?P<name>[\w.-]+)\s*(?P<extras>\[[\w\s,.-]*])?\s*@\s*)?"
    r"(?P<url>(?:git\+(?:https?|ssh|file)|https?)://[^\s;\0]+)\s*(?:;(?P<marker>.*?))?"
    r"(?P<hashes>(?:\s--hash[\s=]+\w+:\w+\s*)*)"
)
_EGG = re.compile(r"(?<=[#&])egg=([\w.-]+)(\[[\w,.-]*])?[^&]*&?")


@dataclass(frozen=True, order=True)
class Direct:
    url: str
    name: str = ""  # where the line gives it
    extras: str = ""  # with their brackets
    hashes: str = ""  # as pip's options
    marker: str = ""

    @classmethod
    def parse(cls, line: str) -> Direct | None:
        if not (found := _LINE.fullmatch(" ".join(line.split()))):
            return None
        egg = _EGG.search(found["url"]) or ("", "", "")
        url, extras = _EGG.sub("", found["url"]).rstrip("#&"), found["extras"] or egg[2] or ""
        marker = (found["marker"] or "").strip()
        return cls(url, found["name"] or egg[1], extras.replace(" ", ""), found["hashes"].strip(), marker)

    @property
    def file(self) -> str:
        return re.split("[#?]", self.url)[0].rpartition("/")[2]

    @property
    def is_wheel(self) -> bool:
        return self.url.startswith("http") and self.file.endswith(".whl")

    def __str__(self) -> str:
        return hide_url_secrets(self.url)

    def make_wheel(self, folder: Path, target: Target, stall: float, say: Say) -> None:
        """Download it into `folder`, or build it there."""
        say(f"{'downloading' if self.is_wheel else 'building'} {self}")
        download = ["download", f"--dest={folder}", *target.pip_arguments()]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            file = Path(scratch, "requirement")  # in a file, pip fills in the URL's variables
            file.write_text(
                f"{self.name}{' @ ' * bool(self.name)}{self.url} {self.hashes}\n", encoding="utf-8"
            )
            arguments = [*(download if self.is_wheel else ["wheel", f"--wheel-dir={folder}"]), "--no-deps"]
            try:
                patience = max(stall, UNPACK_WAIT)  # git and a build say nothing either
                run_pip(
                    [*arguments, f"--requirement={file}"], Path(scratch), None, None, patience, lambda _: None
                )
            except Refusal as refusal:
                if "not a supported wheel" in refusal.log:
                    cause, fix = f"{self.file} is not for {target}.", "Name the wheel for the hosts' Python."
                    raise Unavailable(refuse("no-wheel", cause, fix).findings) from None
                if refusal.findings[0].code != "download-failed":
                    raise
                cause = f"pip could not get a wheel of {self} on the control node."
                raise refuse("download-failed", cause, "See its log.", log=refusal.log) from None
        if not (self.is_wheel or any(folder.glob("*-none-any.whl"))):
            fix = (
                "Build a wheel for the hosts' Python and torch, and give its URL or put it in deploy.wheels."
            )
            raise bad_requirement(f"{self} has compiled code", fix)


def require_trusted(wanted: Iterable[Direct], own_lines: Iterable[str]) -> None:
    """A build runs the package's code, so a line that only a host has must not start one."""
    trusted = {one.url for one in map(Direct.parse, own_lines) if one}
    for one in wanted:
        if not (one.is_wheel or one.url in trusted):
            why = f"a host's file asks for {one}, and building that would run its code on the control node"
            raise bad_requirement(why, f"If you trust it, add `{one}` to deploy.requirements too.")
