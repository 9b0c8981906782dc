"""A cluster file after loading: defaults filled in, rules checked, nothing left to interpret."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Finding
from flodl_modules.module_utils.base.remote import parse_ip
from flodl_modules.module_utils.model.precision import STORED, Precision, parse_precision

from .farm import Farm
from .values import is_local_source, names_loopback
from .workloads import Traits, traits_of

State = Literal["ready", "dialing", "joined"]


@dataclass(frozen=True)
class Ssh:
    target: str
    user: str | None = None
    port: int | None = None
    identity_file: Path | None = None
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Node:
    """One pipeline stage's place and settings."""

    address: str  # a name or an IP, without brackets
    port: int
    host: str  # the name of its Host
    ckpt_dir: str  # a path on that host, as typed
    devices: tuple[str, ...] = ("cpu",)  # canonical names; the first is the primary
    precision: str = "bf16"
    kv_cache: str = "device"
    rng_seed: int | None = None  # the node's, else the pipeline's
    max_ram_gb: float | None = None
    layers: tuple[int, int] | None = None  # half-open
    role: str = "active"
    standby_for: str | None = None  # spelt as that node's addr
    discovered: bool = False
    any_device: bool = False  # discovered with no device: it takes its host's GPUs, if there are any
    has_precision: bool = False  # whether the user has set `precision`

    @property
    def addr(self) -> str:
        return join_address(self.address, self.port)

    @cached_property
    def number_format(self) -> Precision:
        """`precision`, parsed. A file may name one that loads and that `unsupported` then refuses."""
        return parse_precision(self.precision)

    def for_checkpoint(self, is_quantized: bool) -> Node:
        """With no `precision`, a node keeps a quantised checkpoint as it is stored."""
        is_unset = not self.has_precision and self.precision == Node.precision
        return replace(self, precision=STORED.name) if is_quantized and is_unset else self


@dataclass(frozen=True)
class Pipeline:
    model: str  # a hub name, or the absolute path of a folder on the control node
    nodes: tuple[Node, ...]  # in pipeline order, the discovered ones last
    revision: str | None = None
    policy: str = "ram_balanced"
    context: int | None = None  # unset: 4096, or the model's limit where that is lower
    max_requests: int = 64
    heartbeat_timeout: float = 5.0
    speculation: bool = True
    draft_model: str | None = None  # named as `model` is
    serve_weights: bool = False  # the controller's host keeps the whole model, for any node to fetch
    retired: tuple[str, ...] = ()  # the nodes that `drain` has made draining, by addr
    reserve_ram_gb: float = 0.5
    rng_seed: int | None = None
    optimize: str = "throughput"
    hop_secs: float | None = None  # unset: as the probe measures it
    kv_bytes_per_layer_token: int | None = None
    precision_ladder: tuple[str, ...] = ()
    newcomer: Node | None = None  # with discovery, the settings of a node that dials in; it has no place yet
    names: tuple[str, ...] = ()  # by which clients ask for it; none: its model's own
    key: str = field(default="pipeline", compare=False)  # its block in the file, such as "pipelines[1]"

    @property
    def served_as(self) -> tuple[str, ...]:
        return self.names or (self.model,)

    @cached_property
    def ladder(self) -> tuple[Precision, ...]:
        """`precision_ladder`, parsed."""
        return tuple(map(parse_precision, self.precision_ladder))

    @property
    def aim(self) -> str:
        """What the policy and the objective together ask of the planner."""
        return self.policy if self.policy == "manual" or self.optimize == "throughput" else self.optimize

    @property
    def needs_speeds(self) -> bool:
        return self.aim in ("throughput", "auto", "latency")


@dataclass(frozen=True)
class Worker:
    """An entry of floDl's `cluster.workers`. Its paths are on that host, as typed."""

    local_devices: tuple[int, ...] | None = None  # None: all
    nccl_socket_ifname: str = ""  # may be blank for a lone worker
    path: str = ""
    arch: str | None = None  # None: whatever <path>/libtorch/.active names
    data_path: str | None = None
    docker: str | None = None
    tunnel: bool = False
    gpu_ram_share: float | None = None  # the worker's, else the cluster's
    ssh: Ssh | None = None  # how the launcher logs in; its identity_file is on the controller


@dataclass(frozen=True)
class Source:
    from_: str  # the key `from`
    cwd: str | None = None
    build: str = "cargo build --release"
    bin: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether it is a folder on the control node, which `from_` names as it was typed."""
        return is_local_source(self.from_)


@dataclass(frozen=True)
class Join:
    """floDl's `join` recipe, without its token. Its paths are on the host, as typed."""

    controller: str = "127.0.0.1:1337"  # always with a port
    ssh: Ssh | None = None
    bin: str | None = None
    source: Source | None = None
    libtorch: str | None = None  # auto, cpu, cu126, cu128, rocm7.0 or rocm7.1; None: keep the active one
    host: str | None = None
    devices: tuple[int, ...] | None = None  # None: all
    persist: bool = False
    data_path: str | None = None  # /flodl/data where only data_source is given
    data_source: str | None = None
    gpu_ram_share: float | None = None  # on a Host: the recipe's, else the worker's, else the cluster's
    sig_probe: bool = True
    args: tuple[str, ...] = ()
    # The keys as given, which a later override is merged into.
    given: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class Admission:
    """floDl's `cluster.controller.join`, without its token."""

    min_rank_start: int | None = None  # None: every GPU of the workers, one of which offers `all`
    target_ranks: int | None = None  # None: the same, or no target with discovery or a manual start
    join_timeout: int = 300
    max_join_timeout: int = 600
    open_admission: bool = False
    discovery: bool = False
    tunnel_only: bool = False
    start: str = "auto"


@dataclass(frozen=True)
class TokenSource:
    """One place that the file names for the token. `declared_token` reads it."""

    kind: Literal["text", "env", "file"]
    where: str  # "file:line: key"
    value: str = field(repr=False)  # the token or its Vault text, a variable's name, or a path


@dataclass(frozen=True)
class Host:
    name: str  # its name in the inventory and in reports
    address: str  # what other hosts dial
    ssh: Ssh | None = None  # None: this machine
    become: bool = False
    user: str | None = None  # who runs the services; None: whoever logs in
    home: str | None = None  # deploy.home, a path on that host
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # may hold secrets
    ssh_implied: bool = False  # the file gives no ssh for it, so its address may be this machine's
    optional: bool = False  # only discover.ssh_hosts gives it work, so it is skipped if it fails
    worker: Worker | None = None  # its entry in cluster.workers
    join: Join | None = None  # the recipe with this host's overrides
    python: str | None = None  # deploy.python, a path on that host


@dataclass(frozen=True)
class Controller:
    host: str  # the name of its Host; floDl's launcher need not run on one
    address: str  # what nodes dial
    port: int = 1337
    tunnel_only: bool = False  # ours then listens on loopback alone
    private: bool = False  # its address is on the private network, and it listens nowhere else
    path: str = field(default="", compare=False)  # the checkout in which floDl's launcher runs
    standby: Controller | None = None  # a pipeline's second controller

    @property
    def each(self) -> tuple[Controller, ...]:
        """This one, and its standby if it has one."""
        return (self, self.standby) if self.standby else (self,)

    @property
    def inside(self) -> str:
        """What its own host dials."""
        return "127.0.0.1" if self.tunnel_only else self.address

    @property
    def url(self) -> str:
        return f"http://{join_address(self.inside, self.port)}"

    @property
    def names(self) -> list[str]:
        """What the cluster's own HTTPS certificate is valid for, a tunnel's near end included."""
        own = {name for one in self.each for name in (one.address, one.host)}
        return sorted(filter(str.isascii, {*own, "localhost", "127.0.0.1", "::1"}))

    @property
    def bind(self) -> str:
        """Every address, as hosts may dial one that NAT translates; loopback where the file says loopback."""
        if self.private or names_loopback(self.inside):
            return self.inside if parse_ip(self.inside) else "127.0.0.1"
        return "::" if ":" in self.address else "0.0.0.0"


@dataclass(frozen=True)
class Network:
    """The private network of `deploy.network: wireguard`."""

    subnet: str
    interface: str
    endpoints: tuple[str, ...]  # the controller's host, as it is dialled from outside the tunnel
    port: int = 21820
    mtu: int = 1380

    @property
    def env(self) -> dict[str, str]:
        """What keeps gloo, TensorPipe and NCCL on it. Left alone, NCCL would prefer InfiniBand."""
        names = dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), self.interface
        )
        return {**names, "NCCL_NET": "Socket"}


CONTROL_NODE, WHOLE_FILES = "control-node", "hub-whole-files"


@dataclass(frozen=True)
class Supply:
    """Where software comes from, and how much of it the control node may keep."""

    wheels: Path | None = None  # deploy.wheels: take wheels from this folder alone
    index: tuple[str, ...] = ()  # deploy.index: hosts install from these indexes themselves
    conda_channel: str = "conda-forge"  # deploy.conda_channel: the source of the standalone Python
    cache_gb: float | None = None  # deploy.cache_gb: most model bytes on the control node's disk
    weights_from: str = CONTROL_NODE  # deploy.weights_from
    libtorch_mirror: str | None = None  # deploy.libtorch_mirror: a URL, or an absolute path
    libtorch_wheel: str | None = None  # deploy.libtorch_wheel: a version, or an absolute path
    libtorch_sha256: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by variant, as typed

    @property
    def hosts_download(self) -> bool:
        """Whether hosts take their weights from the hub themselves."""
        return self.weights_from != CONTROL_NODE


@dataclass(frozen=True)
class Drivers:
    """`deploy.drivers`."""

    reboot: bool = False
    vendors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # as typed, with each key's text


@dataclass(frozen=True)
class Cluster:
    path: Path  # absolute
    name: str = "default"
    workload: str | None = None
    # The workload's own keys of `deploy`, as typed. One that is unset has its schema's default, or None.
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    until: State | None = None  # None: the workload's default
    hosts: tuple[Host, ...] = ()
    controller: Controller | None = None
    pipeline: Pipeline | None = None  # the first, where the file has several
    other_pipelines: tuple[Pipeline, ...] = ()
    supply: Supply = Supply()
    drivers: Drivers | None = None  # None: the hosts keep what they have
    network: Network | None = None  # None: the hosts' own
    trusted_network: bool = False  # PyTorch's unauthenticated ports may listen anywhere on it
    ssh_config: Path | None = None
    home: str | None = None  # deploy.home as it applies to the control node
    stall_timeout: float = 120.0  # deploy.stall_timeout: seconds that any step may make no progress
    notices: tuple[Finding, ...] = ()  # warnings and notices; errors are raised
    faults: tuple[Finding, ...] = ()  # the errors that a lenient load let pass
    merged: Mapping[str, Any] = field(default_factory=dict)  # the merged file, secrets masked
    join: Join | None = None  # the recipe before any host's overrides
    admission: Admission = Admission()
    checkpoint_path: str | None = None  # deploy.checkpoint_path, a path on every host
    requirements: tuple[str, ...] = ()  # deploy.requirements, besides those of the script
    extras: tuple[str, ...] = ()  # deploy.extras, of the script's locked project
    launcher: tuple[str, ...] = ()  # the words of deploy.launcher; none: torchrun
    secrets: tuple[str, ...] = ()  # deploy.secrets: the names of variables on the control node
    max_tries: int = 3  # deploy.max_tries
    stop_timeout: int = 120  # deploy.stop_timeout
    hang_timeout: float = 600  # deploy.hang_timeout; 0: no watch
    hang_restart: bool = False  # deploy.hang_restart
    image_variants: tuple[str, ...] = ()  # deploy.image.variants, as typed
    image_keeps: tuple[str, ...] = ()  # deploy.image.keep
    files: tuple[Path, ...] = ()  # every file that was merged, lowest first
    farm: Farm | None = None  # where the recipe is that of floDl's wizard
    tokens: tuple[TokenSource, ...] = ()
    api_key: TokenSource | None = None  # where the user's own is
    certificate: tuple[TokenSource, ...] = ()  # the files of the user's own HTTPS chain and key
    # What a host that only the inventory names starts from.
    host_defaults: Host = field(default_factory=lambda: Host("", ""), repr=False)
    # Where each setting was given: "file:line" by dotted key, such as "pipeline.nodes[0].device".
    places: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def traits(self) -> Traits:
        return traits_of(self.workload)

    @property
    def label(self) -> str:
        """What the commands call it: a farm with no deploy.name goes by the farm's."""
        return self.farm.name if self.farm and self.name == Cluster.name else self.name

    @property
    def takes_inventory(self) -> bool:
        """Whether the file leaves it to the inventory to name the hosts that follow its recipe."""
        if self.traits.has_runs:
            return not any(host.join for host in self.hosts)
        return not self.hosts and not self.pipeline

    @property
    def pipelines(self) -> tuple[Pipeline, ...]:
        return (self.pipeline, *self.other_pipelines) if self.pipeline else ()

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Those of every pipeline."""
        return tuple(node for pipeline in self.pipelines for node in pipeline.nodes)

    def with_pipelines(self, *pipelines: Pipeline) -> Cluster:
        return replace(self, pipeline=next(iter(pipelines), None), other_pipelines=pipelines[1:])

    def host(self, name: str) -> Host | None:
        return next((host for host in self.hosts if host.name == name), None)

    def controller_on(self, name: str) -> Controller | None:
        """The controller, or its standby, that runs on this host."""
        return (
            next((one for one in self.controller.each if one.host == name), None) if self.controller else None
        )

    def listen_address(self, declared: str) -> str:
        """What a service listens on, for `own_address` to resolve on its host."""
        return f"%{self.network.interface}" if self.network else declared

    def service_env(self, host: Host) -> dict[str, str]:
        """The variables of a service that moves tensors."""
        return {**host.env, **(self.network.env if self.network else {})}

    def nodes_on(self, name: str) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.host == name)
