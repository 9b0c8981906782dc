"""What a training host tells its controller.

The controller says `form` (get ready), `start` and `stop`. A host answers each, and opens each
connection, with a `report` of its whole state, so that neither end depends on what the other missed.

Before that a host sends the `files` that its hello counts, and hears `accepted` or `refused`.
`pin` has it keep its version for a run. `unpin` ends that, and it answers `unpinned` or dials again.
`look` has it read its files again. A host sends `health`, the faults of its GPUs, before its first report and
then every second.

A host says which `job` it runs, and sends its ranks' `output`, which the controller says it has `logged`. It
answers `watch` with `progress`, and a `question` on a connection of its own. `take` has it take up the source
and arguments that a question has staged, and dial again.

A host that is being shut down says `stopping`. The others then get a `stop` that lets their scripts `save`.
"""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass, fields
from typing import Any, Literal

from ..protocol import Message, printable

MAX_DEVICES = 256
MAX_FILES = 50_000
TICKET = "Flodl-Ticket"  # the header by which an answer names its question
ANSWER_STALL = 120.0


@dataclass(frozen=True)
class HostHello:
    host: str
    identity: str  # of the machine
    instance: str  # of the process
    release: str
    signature: str  # empty: not to be compared
    build: str
    ip: str
    devices: list[int]
    gpus: list[str]
    files: int = 0  # how many it will list
    edition: str = ""  # digests its whole version, its own settings included
    shared: str = ""  # digests the variables, data and requirements that the file gives to all hosts
    run: str = ""  # the id of the run whose version it keeps
    ends: bool = False  # `up --force` has ended that run
    unable: str = ""  # why it cannot offer that version
    request: str = ""  # the id of the last `fdl-deploy run` that it has taken up

    @property
    def ranks(self) -> int:
        return len(self.devices) or 1

    @classmethod
    def from_json(cls, node: Message) -> HostHello:
        """Raises ValueError for one that no agent would send."""
        hello = cls(**{one.name: node.get(one.name, one.default) for one in fields(cls)})
        texts = [hello.host, hello.identity, hello.instance, hello.release, hello.signature, hello.build]
        texts += [hello.edition, hello.shared, hello.run, hello.request]
        kinds = [([*texts, hello.ip, hello.unable], str), ([hello.files], int), ([hello.ends], bool)]
        if not (all(_all(*one) for one in kinds) and _all(hello.devices, int) and _all(hello.gpus, str)):
            raise ValueError("an incomplete hello")
        if not 0 <= hello.files <= MAX_FILES:
            raise ValueError(f"over {MAX_FILES} files")
        if not hello.host.strip() or any(text != printable(text, 255) for text in (*texts, *hello.gpus)):
            raise ValueError("a blank, overlong or unprintable name")
        if len(hello.devices) > MAX_DEVICES or len(set(hello.devices)) < len(hello.devices):
            raise ValueError(f"repeated devices, or over {MAX_DEVICES}")
        _check_ip(hello.ip)
        return hello


@dataclass(frozen=True)
class Report:
    stage: Literal["idle", "ready", "running", "ended"] = "idle"
    forming: str = ""  # the one that all but `idle` is about
    ip: str = ""
    port: int = 0  # free for the store, should this host be the first
    checkpoints: str = ""  # the id in its checkpoint folder
    status: int = 0
    stopped: bool = False  # it ended on the controller's word
    log: str = ""
    copies_port: int = 0  # on which the other hosts can ask for its checkpoints

    @classmethod
    def from_json(cls, data: Message) -> Report:
        data = {"copies_port": 0, **data}  # which the first release has not stored
        report = cls(**{entry.name: data[entry.name] for entry in fields(cls)})
        if any(type(getattr(report, entry.name)) is not type(entry.default) for entry in fields(cls)):
            raise ValueError("not a report")
        if report.stage == "ready":
            _check_ip(report.ip)
        return report


def _all(items: Any, kind: type) -> bool:
    return isinstance(items, list) and all(type(item) is kind for item in items)


def _check_ip(text: str) -> None:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        raise ValueError("no IP address of its own") from None
