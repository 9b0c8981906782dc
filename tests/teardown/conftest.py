import os

import pytest

from flodl_modules.module_utils.base.account import Account
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.site import Site


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """All that a host may write, with a home in it."""
    monkeypatch.delenv("FLODL_HOME", raising=False)
    monkeypatch.delenv("FDL_LIBTORCH_CASE", raising=False)
    (tmp_path / "disk/home").mkdir(parents=True)
    return tmp_path / "disk"


@pytest.fixture
def site_of(disk):
    def site_of(cluster="test-a", host="h1", home=None):
        account = Account("tester", os.geteuid(), os.getegid(), disk / "home")
        return Site(cluster, host, account, Layout.of(account, home, cluster, host))

    return site_of
