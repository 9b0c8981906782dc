"""The version that a run began with. Each of its hosts keeps this record until the run has ended."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base.files import remove, write_json
from ..base.layout import FORMAT, TEXT_OR_NONE, Layout, exactly, read_stored
from ..base.records import Service
from ..install.release import JOIN

UNNAMED_RUN = "unnamed"  # the id of a run that began before runs had ids
_SCRIPT = exactly(
    **dict.fromkeys(("path", "signature", "cwd"), str),
    **dict.fromkeys(("tree", "commit"), TEXT_OR_NONE),
    requirements=[str],
    args=([str], None),
)
SCRIPT_RECORD: dict[str, Any] = {"script": _SCRIPT, "environments": {str: str}}
_VERSION = exactly(
    **SCRIPT_RECORD,
    **dict.fromkeys(("libtorch", "data_path", "data_source", "checkpoint_path"), TEXT_OR_NONE),
    args=[str],
    env={str: str},
    shared=str,
    launcher=[str],
)
_PIN = exactly(
    run=str,
    version=_VERSION,
    files={str: str},
    copy=TEXT_OR_NONE,
    environ={str: str},
    recorded=str,
    ended=bool,
)


@dataclass(frozen=True)
class Version:
    """All that a deploy decides of what a host's ranks run."""

    script: Mapping[str, Any]  # the fields of record.Script
    environments: Mapping[str, str]
    args: Sequence[str]
    env: Mapping[str, str]
    libtorch: str | None
    data_path: str | None
    data_source: str | None
    checkpoint_path: str | None
    shared: str = field(compare=False)  # digests what of these the file gives to all hosts
    launcher: list[str] = field(default_factory=list)  # none: torchrun

    @classmethod
    def of(cls, service: Service, record: Mapping[str, Any]) -> Version:
        """From the `join` service of a manifest, and a stored script record."""
        recipe = service["settings"]["recipe"]
        return cls(
            record["script"],
            record["environments"],
            recipe["args"],
            # How ranks reach each other follows the deploy: the old interface may be gone.
            {name: value for name, value in service["env"].items() if not names_interface(name)},
            recipe["libtorch"],
            recipe["data_path"],
            recipe["data_source"],
            service["settings"]["checkpoint_path"],
            service["settings"].get("shared", ""),
            list(service["settings"].get("launcher", ())),
        )


def names_interface(variable: str) -> bool:
    return variable.endswith("_SOCKET_IFNAME")


def join_service(layout: Layout, release: str | None = None) -> Service | None:
    """That of a torch host's release, by default the active one."""
    service = layout.service(JOIN, release)
    return service if service and "script" in service["settings"] else None


def is_pinning(service: Service | None) -> bool:
    """Whether the agent of a `join` service writes pins. Those of the first release did not."""
    return service is not None and "shared" in service["settings"]


def deployed_version(layout: Layout, release: str | None = None) -> Version | None:
    service = join_service(layout, release)
    if service is None:
        return None
    record = read_stored(layout.root / f"script/records/{service['settings']['script']}.json", SCRIPT_RECORD)
    return Version.of(service, record) if record else None


@dataclass(frozen=True)
class Pin:
    run: str
    version: Version
    files: Mapping[str, str]  # the digests of the code and configuration that it began with
    copy: str | None  # the tree that holds those files, where no deploy delivered them
    environ: Mapping[str, str]  # the variables of its first ranks, which a later `env` may hide
    recorded: str  # the signature in the script's record then, which join.bin may have been ahead of
    ended: bool = False  # by `up --force`; the controller has yet to hear of it

    @classmethod
    def read(cls, layout: Layout) -> Pin | None:
        stored = (read_stored(_file(layout), {"pin": _PIN}) or {}).get("pin")
        return cls(**{**stored, "version": Version(**stored["version"])}) if stored else None

    @classmethod
    def is_damaged(cls, layout: Layout) -> bool:
        return _file(layout).exists() and cls.read(layout) is None

    def write(self, layout: Layout) -> None:
        write_json(_file(layout), {"format": FORMAT, "pin": asdict(self)}, 0o600)

    @staticmethod
    def remove(layout: Layout) -> None:
        remove(_file(layout))

    @property
    def uses(self) -> set[str]:
        """The names of the trees and environments that no pruning may take."""
        trees = [self.copy, f"{self.copy}.partial"] if self.copy else [self.version.script["tree"]]
        return {*trees, *self.version.environments.values()}


def _file(layout: Layout) -> Path:
    return layout.state / "pin.json"


def is_outdated(layout: Layout, release: str | None = None) -> bool:
    """Whether a run is under way here on another version than that of `release`, or of the active one."""
    pin = Pin.read(layout)
    deployed = deployed_version(layout, release) if pin and not pin.ended else None
    if pin is None or deployed is None:
        return False
    same_script = deployed.script["signature"] in (pin.version.script["signature"], pin.recorded)
    return not same_script or replace(deployed, script=pin.version.script) != pin.version
