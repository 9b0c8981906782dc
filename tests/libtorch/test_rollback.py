"""A libtorch that a deploy has replaced in its own folder."""

import pytest

from flodl_modules.module_utils.base.files import read_json, sha256_file, write_json
from flodl_modules.module_utils.base.installed import begin
from flodl_modules.module_utils.deploy.written import tidy
from flodl_modules.module_utils.tasks import libtorch as task
from flodl_modules.module_utils.versions.good import last_good, restore_variant, settle
from tests.teardown.conftest import disk, site_of  # noqa: F401
from tests.teardown.support import contents, libtorch, purge
from tests.teardown.test_pruning import release

from .archive import small_archive


@pytest.fixture
def site(site_of):  # noqa: F811
    site = site_of()
    release(site, "one", join={"recipe": {"libtorch": "cpu"}})
    return site


def install(site, mirror, word):
    """Another archive of the same variant, named by its hash."""
    sha256 = sha256_file(small_archive(mirror, files={"libtorch/share/word": word}))
    options = {name: spec.get("default") for name, spec in task.ARGUMENTS.items()}
    options |= {"variant": "cpu", "mirror": str(mirror), "direct": True, "devices": [], "host": site.host}
    begin(site)
    task.run_task(site.account, {**options, "sha256": {"cpu": [sha256]}}, site=site, check=False)


def words(site):
    files = site.layout.flodl_home.glob("libtorch/precompiled/*/share/word")
    return {file.parents[1].name: file.read_text() for file in files}


def roll_back(site):
    return restore_variant(site.layout, last_good(site.layout))


@pytest.mark.parametrize("exchange", [True, False])
def test_the_good_one_comes_back_after_two_deploys_that_never_came_up(site, tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr("flodl_modules.module_utils.libtorch.store.exchange", lambda *paths: False)
    install(site, tmp_path, "good")
    settle(site.layout, serves=True, check=False)
    for word in ("bad", "worse"):
        install(site, tmp_path, word)
    assert words(site)["cpu"] == "worse"

    assert (roll_back(site), roll_back(site)) == (["restore libtorch precompiled/cpu"], [])

    assert words(site)["cpu"] == "good"
    tidy(site.layout, site.account, check=False)
    assert words(site) == {"cpu": "good"}


def test_it_comes_back_for_a_version_that_the_first_release_recorded(site, tmp_path):
    install(site, tmp_path, "good")
    settle(site.layout, serves=True, check=False)
    record = site.layout.state / "good.json"
    write_json(record, {key: value for key, value in read_json(record).items() if key != "copy"})
    install(site, tmp_path, "bad")

    assert (roll_back(site), roll_back(site)) == (["restore libtorch precompiled/cpu"], [])
    assert words(site)["cpu"] == "good"


def test_a_repair_is_not_undone(site, tmp_path):
    library = libtorch(site, tmp_path) / "lib/libtorch.so"
    settle(site.layout, serves=True, check=False)
    library.write_text("damaged")
    libtorch(site, tmp_path)

    assert roll_back(site) == [] and library.read_bytes().startswith(b"\x7fELF")


def test_the_users_own_copy_comes_back_too_and_outlives_the_purge(site, tmp_path):
    folder = libtorch(site, tmp_path, for_cluster=False)
    for ours in folder.glob(".*.json"):  # as floDl installs it
        ours.unlink()
    libtorch(site, tmp_path)
    settle(site.layout, serves=True, check=False)
    before = contents(folder)
    install(site, tmp_path, "bad")

    assert roll_back(site) and contents(folder) == before

    purge(site)
    assert contents(folder) == before and list(folder.parent.iterdir()) == [folder]


def test_a_second_copy_of_the_users_does_not_cost_the_first(site, tmp_path):
    for word in ("first", "second"):
        install(site, tmp_path, word)
        (site.layout.flodl_home / "libtorch/precompiled/cpu/.receipt.json").unlink()
    install(site, tmp_path, "ours")

    assert sorted(words(site).values()) == ["first", "ours", "second"]
