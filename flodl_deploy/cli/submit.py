"""Sends a run's source and arguments through the controller, and says when that takes a deploy first."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from flodl_modules.module_utils.base.proof import fingerprint
from flodl_modules.module_utils.install.release import release_name

from ..config import Cluster, Host
from ..supply.source_folder import SourceFolder, folder_of, write_archive
from ..workloads.torch import manifest_for, script_origin, secrets_check
from .common import progress
from .controller import controller_client, own_token


def sender_of(cluster: Cluster) -> Host | None:
    """A host whose source stands for all, where that is one folder on this machine and has no build."""
    trainers = [host for host in cluster.hosts if host.join]
    kinds = [(folder_of(cluster, host), script_origin(host)) for host in trainers]
    if not kinds or any(kind != kinds[0] for kind in kinds):
        return None
    return trainers[0] if kinds[0][0] and not kinds[0][1]["source"]["build"] else None


def releases_of(cluster: Cluster) -> dict[str, str]:
    """The release that a deploy would give each host. Empty where only a deploy can tell."""
    token = own_token(cluster)
    if not token or cluster.takes_inventory:
        return {}
    return {
        (host.join and host.join.host) or host.name: release_name(
            manifest_for(cluster, host, fingerprint(token), secrets_check(cluster, token))
        )
        for host in cluster.hosts
    }


def why_deploy(cluster: Cluster, state: Mapping[str, Any] | None, releases: Mapping[str, str]) -> str | None:
    """What the control node knows to need a deploy. The hosts may find more."""
    if state is None:
        return "The cluster is not up."
    if not sender_of(cluster) and any(host.join and host.join.source for host in cluster.hosts):
        return "The hosts fetch or build the source."
    if state["release"] not in releases.values():
        return "The file's settings are not the controller's, or come from an inventory."
    return None


def submit(
    cluster: Cluster,
    folder: SourceFolder | None,
    args: Sequence[str] | None,
    *,
    releases: Mapping[str, str] | None = None,
    deployed_for: float = 0.0,
) -> int:
    """Returns the run's number once it has begun. `deployed_for` is how long ago our own deploy began."""
    sender, told = sender_of(cluster), set[str]()
    with controller_client(cluster, asks=True) as client, tempfile.TemporaryFile() as archive:
        held = []
        if folder:
            with client.download("/run/digests") as reply:
                held = reply.object()["digests"]
        write_archive(archive, folder, held, args=args, source=sender and script_origin(sender)["source"])
        head = json.dumps({"releases": releases or {}, "deployed_for": deployed_for}).encode() + b"\n"
        archive.seek(0)
        with contextlib.closing(client.upload("/run/submit", head, archive)) as events:
            for event in events:
                if event.get("done"):
                    return int(event["run"])
                for cause in set(event["refused"]) - told:
                    told.add(cause)
                    progress(f"A host is refused: {cause}")
    raise AssertionError("events end with `done` or a refusal")
