import functools

import pytest

from flodl_modules.module_utils.libtorch.ensure import ensure_libtorch
from flodl_modules.module_utils.libtorch.origin import Origin

from .mirror import Mirror


@pytest.fixture(autouse=True)
def no_outside(monkeypatch):
    """Nothing here may aim at PyTorch's site or wait out a retry."""
    monkeypatch.setattr("flodl_modules.module_utils.libtorch.origin.SITE", "/no-site-in-tests")
    monkeypatch.setattr("flodl_modules.module_utils.base.download.ATTEMPTS", 2)
    for name in ("FDL_LIBTORCH_CASE", "http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def mirror(tmp_path):
    with Mirror(tmp_path / "mirror") as mirror:
        yield mirror


@pytest.fixture
def store(tmp_path):
    return tmp_path / "flodl home" / "libtorch"


@pytest.fixture
def ensure(store, mirror):
    def ensure(wanted="cpu", gpus=(), **options):
        return ensure_libtorch(store.parent, wanted, gpus, **options)

    return functools.partial(ensure, origin=Origin(mirror.url), check=False)
