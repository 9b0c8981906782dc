"""The plan, as the roles receive it in `flodl_plan`."""

from __future__ import annotations

from typing import Any, TypedDict

from flodl_modules.module_utils.base.records import Manifest


class HostPlan(TypedDict, total=False):
    """What one host has to do. Empty for a host that runs no service."""

    manifest: Manifest
    release: str
    folders: list[str]  # for root to create
    environment: dict[str, Any] | None  # the fields of `Needs`, where one must be built
    units: dict[str, list[str]]  # the weights to send, by service
    files: dict[str, list[str]]  # the weight files to write
    pipelines: list[int]  # where the manifest's pipelines are among the plan's
    unchecked: list[str]  # the services whose checkpoint must be hashed
    stage: bool  # whether the release must be written
    steps: dict[str, list[str]]  # this and the next two in words
    prepare: list[str]
    activate: list[str]


class Fallback(TypedDict):
    """Where a failed deploy returns to. `hosts` is empty with no way back."""

    hosts: dict[str, str | None]  # each one's last good release, or None if it ran nothing
    first: str | None
    last: str | None


class Plan(TypedDict, total=False):
    """Each step of planning gives some of the keys."""

    workload: str | None
    hosts: dict[str, HostPlan]
    switching: list[str]  # the hosts whose services change
    last: str | None  # the host that switches after all others
    until: str
    force: bool
    fallback: Fallback
    left_out: list[str]
    advice: list[dict[str, Any]]  # the warnings, under a key that Ansible leaves alone
    # One pipeline's. The whole plan has those of the first, with the `stages` and `unused` of all.
    key: str  # its block in the file
    names: list[str]
    model: dict[str, Any]
    draft_model: dict[str, Any] | None
    policy: str
    optimize: str
    aim: str
    context: int
    max_requests: int
    cache_tokens: int | None  # what the requests share
    ladder: str | None
    token_secs: float | None
    stages: list[dict[str, Any]]
    unused: list[dict[str, str]]
    kept: bool
    units: list[str]  # of its model, once for each node of any copy that lacks one
    slots: int
    # Those of all pipelines:
    pipelines: list[Plan]
    checking: dict[str, list[dict[str, Any]]]
    replaced: list[str]  # a node of each that a controller which stays will replace or remove
    retired: list[str]
    retired_before: list[str]
    keeps_controller: bool
    controllers: list[str]  # the hosts of this run that have one
    witness: str | None  # the host that asks the controller on behalf of all
