"""What a pipeline's hosts run now."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..config import Cluster


def deployed_manifests(cluster: Cluster, surveys: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The controller's word comes first."""
    assert cluster.controller
    manifests = (surveys[name]["manifest"] for name in sorted(surveys, key=cluster.controller.host.__ne__))
    return [manifest for manifest in manifests if manifest and "model" in manifest]
