"""Which hosts ask a git server where a ref is, and when the others may go by their answer."""

import pytest
import yaml

from flodl_deploy.agenda import asks_origin, unconfirmed
from flodl_deploy.config import load_cluster

NAMES = ["a", "b", "c", "d"]
URL = "git+ssh://git@forge/train#main"


def askers(folder, url, playing=NAMES, **own):
    hosts = {name: {"join": {"source": {"from": own.get(name, url), "bin": "train"}}} for name in NAMES}
    file = folder / "fdl.cluster.yml"
    file.write_text(yaml.safe_dump({"join": {"controller": "ctl:1337"}, "deploy": {"hosts": hosts}}))
    return "".join(name for name in playing if asks_origin(load_cluster(file, None), name, playing))


def test_the_first_two_of_the_run_ask_for_each_url(tmp_path):
    assert askers(tmp_path, URL) == "ab"
    assert askers(tmp_path, URL, NAMES[1:]) == "bc"
    assert askers(tmp_path, URL, b="git+https://forge/other#main") == "abc"


@pytest.mark.parametrize(
    "url", ["git+file:///srv/train#main", "git+ssh://localhost/train#main", "rsync://nas/train"]
)
def test_every_host_asks_an_origin_that_may_be_its_own_or_is_no_repository(tmp_path, url):
    assert askers(tmp_path, url) == "abcd"


@pytest.mark.parametrize(
    ("told", "confirmed"),
    [
        (["1", "1"], True),
        ([None, "1"], True),
        (["2", "2"], False),
        (["1", "2"], False),
        ([None], False),
        ([], False),
    ],
)
def test_a_build_stands_only_if_every_answer_names_its_commit(told, confirmed):
    surveys = {n: {"origin": {"from": URL, "commit": commit, "asked": True}} for n, commit in enumerate(told)}
    surveys["dead"] = {"dead": True}
    surveys["other"] = {"origin": {"from": URL + "2", "commit": "1", "asked": True}}
    surveys["silent"] = {"origin": {"from": URL, "commit": "1", "asked": False}}

    assert unconfirmed(surveys) == (set() if confirmed else {"silent"})
