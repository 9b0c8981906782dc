"""The tables that a new workload must be entered in."""

from typing import get_args

from flodl_deploy.cli.commands.status import _VIEWS
from flodl_deploy.config.model import Workload
from flodl_deploy.supply.app import SERVICES
from flodl_deploy.workloads import WORKLOADS


def test_each_workload_of_a_file_can_be_planned_shipped_and_shown():
    assert set(get_args(Workload)) == set(WORKLOADS) - {None} == set(SERVICES) == set(_VIEWS)
