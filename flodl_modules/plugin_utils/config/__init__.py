"""The cluster file: reading, merging, checking, and the dataclasses that result."""

from .model import Admission, Cluster, Controller, Host, Join, Node, Pipeline, Source, Ssh, Supply, Worker

__all__ = [
    "Admission",
    "Cluster",
    "Controller",
    "Host",
    "Join",
    "Node",
    "Pipeline",
    "Source",
    "Ssh",
    "Supply",
    "Worker",
]
