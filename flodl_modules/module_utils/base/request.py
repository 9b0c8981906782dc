"""What to look at on one host. The defaults are floDl's rules."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Mapping, Sequence

from .findings import refuse

DEFAULT_DATA_PATH = "/flodl/data"
TIMEOUT = 20.0
MAX_TIMEOUT = 3600.0


@dataclass(frozen=True)
class Request:
    host: str | None = None  # its name in the report
    cluster: str = "default"
    user: str | None = None
    become: bool = False
    home: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    service: bool = False  # the job runs as a service, which has none of a login's library settings
    cwd: str | None = None  # where the search for a floDl project starts
    timeout: float = TIMEOUT
    strict: bool = False
    root: str = "/"  # the folder that holds proc, sys and dev

    # floDl's needs: a GPU, libtorch, NCCL, a data path and build tools. A pipeline has none of them.
    training: bool = True
    script: bool = False  # a torchrun script's: its programs and file, and any GPU in working order
    cpu: bool = False
    devices: Sequence[int] | None = None
    gpu_ram_share: float | None = None
    node_devices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by the node's addr
    any_device: bool = False  # a node will take whatever GPU there is
    skip_libtorch: bool = False  # and NCCL
    libtorch_path: str | None = None
    libtorch_wanted: str | None = None
    docker: str | None = None
    skip_mount: bool = False
    data_path: str | None = None
    data_default: bool = True  # without a data_path, try /flodl/data
    data_source: str | None = None
    programs: Sequence[str] = ("curl", "unzip", "c++")
    headers: str | None = "warning"  # the severity of missing toolkit headers; None: not needed
    project_path: str | None = None
    binary: str | None = None

    disks: Sequence[str] = ()
    checkpoint_path: str | None = None
    measure_copy: bool = False
    hub: str | None = None  # the URL from which the host downloads weights itself

    address: str | None = None  # as declared; None where no tensors travel to this host
    tunnels: bool = False  # it talks to the controller alone, through ssh
    controller: str | None = None  # the name that it dials
    interface: str | None = None  # in the syntax of NCCL_SOCKET_IFNAME
    recipe: Mapping[str, Any] | None = None  # what of it decides where a script's ranks listen
    peers: Sequence[str] = ()  # the other hosts' declared addresses
    ports: Sequence[Mapping[str, Any]] = ()  # address, port, and use: node, controller or launcher
    network: Mapping[str, Any] | None = None  # its settings for the private network, if there is one
    listen: float = 0  # seconds for which a listener awaits the other hosts; 0: start none

    def __post_init__(self) -> None:
        if not 0 < self.timeout <= MAX_TIMEOUT:
            cause = f"The probe's timeout is {self.timeout:g} s."
            fix = f"Give a number of seconds above 0 and up to {MAX_TIMEOUT:.0f}."
            raise refuse("bad-request", cause, fix, permanent=True)
        for name in ("data_path", "libtorch_path", "docker"):
            if getattr(self, name) is not None and not getattr(self, name).strip():
                fix = "Give it a value, or leave it out."
                raise refuse("bad-request", f"The probe's {name} is empty.", fix, permanent=True)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Request:
        unknown = sorted(set(data) - {entry.name for entry in fields(cls)})
        if unknown:
            cause = f"The probe has no setting named {', '.join(unknown)}."
            raise refuse("bad-request", cause, "See `ansible-doc flodl.cluster.probe`.", permanent=True)
        return cls(**{key: value for key, value in data.items() if value is not None or key == "headers"})
