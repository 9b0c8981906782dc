"""The cluster file: reading, merging, checking, and the dataclasses that result."""

from .credentials import (
    api_key_findings,
    certificate_digest,
    certificate_findings,
    check_token,
    declared_token,
    own_api_key,
    own_certificate,
    token_findings,
)
from .inventory import HOST_VARIABLES, with_flags, with_inventory
from .layers import chosen_overlay, find_cluster_file, find_join_file, looks_like_cluster_file
from .loader import load_cluster
from .model import (
    Admission,
    Cluster,
    Controller,
    Host,
    Join,
    Network,
    Node,
    Pipeline,
    Source,
    Ssh,
    State,
    Supply,
    Worker,
)
from .support import unsupported

__all__ = [
    "HOST_VARIABLES",
    "Admission",
    "Cluster",
    "Controller",
    "Host",
    "Join",
    "Network",
    "Node",
    "Pipeline",
    "Source",
    "Ssh",
    "State",
    "Supply",
    "Worker",
    "api_key_findings",
    "certificate_digest",
    "certificate_findings",
    "check_token",
    "chosen_overlay",
    "declared_token",
    "find_cluster_file",
    "find_join_file",
    "load_cluster",
    "looks_like_cluster_file",
    "own_api_key",
    "own_certificate",
    "token_findings",
    "unsupported",
    "with_flags",
    "with_inventory",
]
