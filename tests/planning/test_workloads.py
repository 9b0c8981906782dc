"""The tables that a new workload must be entered in."""

from pathlib import Path

import flodl_runtime
from flodl_deploy.cli.commands.status import _VIEWS
from flodl_deploy.config.schema import cluster_schema, walk
from flodl_deploy.workloads import WORKLOADS


def test_each_workload_of_a_file_can_be_planned_and_shown():
    rules = {key: rule for key, rule, _ in walk(cluster_schema())}
    assert set(rules["deploy.workload"]["enum"]) == set(WORKLOADS) - {None} == set(_VIEWS)


def test_the_workloads_ship_exactly_the_services_of_the_runtime():
    mains = Path(flodl_runtime.__path__[0]).glob("*/__main__.py")
    shipped = {service for workload in WORKLOADS.values() for service in workload.services}
    assert shipped == {f"flodl_runtime.{main.parent.name}" for main in mains}
