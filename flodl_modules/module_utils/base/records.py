"""The JSON records that pass between the control node and a host: its manifest, survey and probe report.

They are plain dicts at run time. Code that receives one as JSON declares its type there, once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, TypedDict

if TYPE_CHECKING:  # Python 3.8 lacks it, and never evaluates an annotation
    from typing import NotRequired


class Service(TypedDict):
    module: str
    env: dict[str, str]
    settings: dict[str, Any]
    key: NotRequired[str]  # a digest of all that its process depends on
    check: NotRequired[str]  # a module that exits 0 once the host has joined, where no controller says so


class NodeWeights(TypedDict):
    ckpt_dir: str
    port: int
    precision: str
    units: list[str]  # the stems of the files that we send
    checkpoint: dict[str, str]  # the SHA-256 of the user's own files, by name
    pipeline: NotRequired[int]  # the position of its pipeline in the manifest, if that is not the first


class Endpoint(TypedDict):
    address: str
    port: int
    standby: NotRequired[Endpoint]  # a pipeline's second controller


class ModelVersion(TypedDict):
    name: str
    revision: str | None
    commit: str | None
    signature: str


class PlacedCard(TypedDict):
    name: str
    layers: int
    vram: int  # with the whole KV cache


class PlacedStage(TypedDict):
    position: int
    layers: list[int]
    precision: str
    devices: list[str]
    gpu_layers: int | None
    gpu: str | None
    vram: int
    covers: str | None
    blocks: NotRequired[int]  # of its KV cache. The first release has neither this nor `cards`.
    cards: NotRequired[list[PlacedCard]]  # its GPUs, in order


class PlacementRecord(TypedDict):
    """The layout that a redeploy keeps. Nodes are named by their addr."""

    inputs: str
    stages: dict[str, PlacedStage]
    unused: dict[str, str]
    standbys: list[str]


class DeployedPipeline(TypedDict):
    """The fields of a manifest that describe one pipeline."""

    model: ModelVersion
    model_files: dict[str, str]
    layers: list[list[Any]]
    draft: NotRequired[ModelVersion]
    placement: NotRequired[PlacementRecord]


class Manifest(TypedDict):
    """What a host should have. Its digest names the release, so any new key makes a new one."""

    format: int
    cluster: str
    app: str
    token: str | None  # its fingerprint
    host: str
    environment: str | None
    model_files: dict[str, str]
    nodes: dict[str, NodeWeights]  # by service
    services: dict[str, Service]
    workload: NotRequired[str]  # absent for floDl and for a pipeline
    python: NotRequired[str]  # where it has no environment
    secrets_check: NotRequired[str]  # changes with the values of deploy.secrets
    controller: NotRequired[Endpoint]  # where it is ours
    model: NotRequired[ModelVersion]  # this and the rest in a pipeline only
    draft: NotRequired[ModelVersion]
    layers: NotRequired[list[list[Any]]]
    retired: NotRequired[list[str]]
    placement: NotRequired[PlacementRecord]
    other_pipelines: NotRequired[list[DeployedPipeline]]  # where the host has a part in several


class Folder(TypedDict):
    path: str
    existing: str  # the nearest folder that exists
    readable: bool
    writable: bool
    device: int
    free: int
    incoming: str
    received: int


class NodeFiles(TypedDict):
    held: dict[str, list[str]]  # the stems of our files, by the model's signature
    checkpoint: dict[str, int]  # the sizes of the user's own files
    checked: dict[str, str | None]  # their hashes, where those still hold
    once: dict[str, str | None]  # their last known hashes
    damaged: list[str]
    doubted: list[str]
    unproven: dict[str, dict[str, str | None]]


class NodeSurvey(Folder, NodeFiles):
    ckpt_dir: str


class GoodVersion(TypedDict):
    """The last version that came up on a host."""

    release: str
    workload: str
    controls: bool


class Survey(TypedDict):
    """What a host is and has."""

    user: str
    root: bool
    python: str
    manager: str
    home: Folder
    flodl_home: str
    active: str | None
    installed: bool
    untidy: bool
    good: GoodVersion | None
    training: bool
    network: bool
    nodes: dict[str, NodeSurvey]  # by port
    manifest: Manifest | None
    releases: list[str]
    environments: list[str]
    damage: dict[str, str]
    agents: dict[str, dict[str, Any]]
    pending: list[str]
    findings: list[dict[str, Any]]
    machine: str
    marks: list[str]
    has_folder: bool
    roster: str | None
    retiring: bool
    saved: NotRequired[list[str]]
    answers: NotRequired[list[dict[str, Any]]]
    standing: NotRequired[dict[str, Any] | None]  # what the last wait would find
    # Added on the control node.
    origin: NotRequired[dict[str, Any]]
    settled: NotRequired[bool]
    far_ends: NotRequired[list[dict[str, Any]]]
    report: NotRequired[Report]  # of a host outside --limit
    # A host that was not surveyed has one of these keys, and no other.
    dead: NotRequired[bool]
    left_out: NotRequired[dict[str, Any]]


class Cpu(TypedDict):
    model: str | None
    cores: int
    copy_gbps: float | None


class Pair(TypedDict):
    """One host's call to another."""

    to: str
    address: str
    source: str | None
    rtt_ms: float | None
    clock_offset_s: float | None
    mbps: float | None
    faults: list[dict[str, Any]]


class Deep(TypedDict):
    """What the deep probe measured on a host."""

    devices: list[dict[str, Any]]
    all_reduces: list[dict[str, Any]]


class Report(TypedDict):
    """What the probe found on a host: floDl's fields, then from `format` on ours."""

    host: str
    gpus: list[dict[str, Any]]
    libtorch: dict[str, Any] | None
    data_path: dict[str, Any] | None
    nccl: dict[str, Any] | None
    issues: list[str]
    warnings: list[str]
    ready: bool
    format: int
    left_out: bool
    findings: list[dict[str, Any]]
    checks: dict[str, list[int]]  # the positions of each check's findings
    system: dict[str, Any] | None
    cpu: Cpu | None
    memory: dict[str, int] | None
    memory_pools: list[dict[str, Any]]
    disks: dict[str, dict[str, Any]]
    checkpoint_path: dict[str, Any] | None
    network: dict[str, Any] | None
    ports: list[dict[str, Any]]
    pairs: list[Pair]
    deep: NotRequired[Deep | None]
    listener: NotRequired[dict[str, Any]]


Surveys = Mapping[str, Survey]  # by host
Reports = Mapping[str, Report]
