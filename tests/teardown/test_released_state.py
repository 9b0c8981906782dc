"""What the first release wrote has no digests in places. It is still removed, and nothing else with it."""

import os
import subprocess
import sys
import time

import pytest

from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.deploy.written import saved_files, tidy
from tests.deploy.test_upgrade import released  # noqa: F401
from tests.source.support import Shop, c_program

from .support import overwrite_unnoticeably, purge
from .test_pruning import release
from .test_purge import kept

pytestmark = pytest.mark.slow
# With the release's own code and test helpers.
INSTALL = """
import os, sys
from pathlib import Path
from flodl_modules.module_utils.account import Account
from flodl_modules.module_utils.layout import Layout
from flodl_modules.module_utils.site import Site
from tests.cohort.test_script import Origins
from tests.source.support import Shop
from tests.teardown.support import libtorch

outside = Path(sys.argv[1])
account = Account("tester", os.geteuid(), os.getegid(), outside / "disk/home")
site = Site("lab", "a", account, Layout.of(account, str(outside / "disk"), "lab", "a"))
libtorch(site, outside / "mirror")
host = Origins(outside / "disk")
host.preparation = type(host.preparation)(host.shelf, "0" * 16, host.preparation.origin, {}, 60)
(host.project / "best.pt").write_text("shipped")
host.deploy(train="1")
host.shelf.write("key", host.shelf.read("0" * 16))
host.form()
host.shelf.file("key").unlink()
(host.layout.envs / "ours").unlink()
host.project.rename(outside / "project")
shop = Shop(outside)
shop.folder = site.layout.root / "source"
shop.write({"best.pt": "shipped"})
shop.ensure()
"""


@pytest.fixture
def site(disk, site_of, released, tmp_path):  # noqa: F811
    command = [sys.executable, "-c", INSTALL, tmp_path]
    subprocess.run(
        command, cwd=released["PYTHONPATH"].partition(":")[0], env={**os.environ, **released}, check=True
    )
    time.sleep(0.02)  # a tick of the file system's clock
    return site_of("lab", "a", str(disk))


def test_a_purge_removes_it_all_but_what_has_been_changed_or_added(disk, site):
    root, variant = site.layout.root, disk / "libtorch/precompiled/cpu"
    changed = [root / name / "best.pt" for name in ("source/run", "source/work", "script/run")]
    for file in (*changed, variant / "include/torch/answer.h"):
        overwrite_unnoticeably(file)
    added = [
        next(root.glob(folder)) / "mine" for folder in ("source/kept/*", "script/trees/*", "script/fetched/*")
    ]
    for file in added:
        write_atomically(file, str(file))
        os.utime(file, (5, 5))

    purge(site)

    (header,) = disk.glob("libtorch/saved/*/precompiled/cpu/include/torch/answer.h")
    assert {disk / name for name in kept(disk)} == {*changed, *added, header}


def test_a_redeploy_and_its_pruning_set_aside_only_what_has_changed(site, tmp_path):
    shop = Shop(tmp_path)
    shop.folder = site.layout.root / "source"
    overwrite_unnoticeably(shop.folder / "run/best.pt")
    trained = (shop.folder / "run/best.pt").read_bytes()
    shop.write({"main.c": c_program("two")})

    for libtorch in ("second", "third"):
        shop.ensure(libtorch_identity=libtorch)
    release(site, "one", join={"recipe": {"source": {"from_": shop.url}}})
    tidy(site.layout, site.account, check=False)

    assert shop.says == "two" and not any(site.layout.root.glob("script/[ft]*/*"))
    (saved,) = site.layout.saved.glob("*/source/run/best.pt")
    assert saved.read_bytes() == trained and saved_files(site) == [str(saved)]
