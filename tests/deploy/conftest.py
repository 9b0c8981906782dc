import os

import pytest

from tests.runtime.tiny import make_tiny_model

from .project import SMOL, Project


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Filled by `fetch`. The test hosts and their control side have no internet, so it must be whole."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    shared.mkdir(exist_ok=True)
    project = Project(tmp_path_factory.mktemp("fetch"), shared)
    stage = {"addr": "stage.invalid:9100", "ssh": "stage.invalid", "ckpt_dir": "models"}
    project.write(SMOL, [stage], controller={"host": "controller.invalid", "ssh": "controller.invalid"})
    project.cli("fetch")
    return shared


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"), max_shard_size="300KB")
