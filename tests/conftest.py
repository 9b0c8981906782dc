"""Fixtures and settings for the whole suite."""

import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.bed import Bed, unavailable
from tests.scheduling import FromBothEnds, put_in_order

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
# Several stages share each core here, and threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Triton reads this when it is imported, which torch or transformers may do first.
if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
    os.environ["TRITON_INTERPRET"] = "1"
INTERN = sys.intern


def pytest_collectstart():
    sys.intern = INTERN  # importing Ansible replaces it, and torch then refuses to import


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        put_in_order(items)


def pytest_xdist_make_scheduler(config, log):
    """Whole files, as the tests of one may share a cluster."""
    config.option.loadscopereorder = False
    return FromBothEnds(config, log)


def pytest_collection_finish():
    # A full collection over torch and transformers would stop a test's threads for long enough to time out.
    gc.freeze()


def require_hosts():
    """Skip where test hosts cannot run, except in CI, where a skip would pass for green."""
    if reason := unavailable():
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must run the tests on hosts, but {reason}", pytrace=False)
        pytest.skip(reason)


def pytest_runtest_setup(item):
    sys.intern = INTERN
    if item.get_closest_marker("hosts"):
        require_hosts()


@pytest.fixture(scope="session")
def make_bed():
    """`with make_bed(count, **options) as bed`, in a test or in a fixture of any scope."""
    require_hosts()
    return Bed


@pytest.fixture(scope="session")
def fixtures():
    """The folder of sample files that lies beside the repository and is never copied into it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "fixtures"
    if not folder.is_dir():
        pytest.skip(f"the sample files are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that all workers of this run share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def torch_cache(run_folder):
    """One control node's cache for all tests that train, so that torch is gathered once in a run."""
    shared = run_folder / "torch-cache"
    shared.mkdir(exist_ok=True)
    return shared
