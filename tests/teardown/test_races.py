"""Another process acts between two steps of ours. A dangling link is a file that went after it was listed."""

import fcntl
import os
import time
from pathlib import Path

import pytest

from flodl_modules.module_utils.agent import supervisor, tether
from flodl_modules.module_utils.base import owned
from flodl_modules.module_utils.base.files import locked, remove, write_atomically, write_json
from flodl_modules.module_utils.base.installed import ensure_folders
from flodl_modules.module_utils.base.layout import HANDOVER_WAIT, own_ports
from tests.source.support import Shop


def test_a_lock_that_is_removed_hides_no_other_agent(site_of):
    layout = site_of().layout
    with locked(layout.service_file("node", "lock"), 0):
        layout.service_file("join", "lock").symlink_to("gone")
        assert list(layout.running()) == ["node"]


def test_a_fork_while_agents_are_listed_keeps_none_from_starting(site_of, monkeypatch):
    layout, flock, inherited = site_of().layout, fcntl.flock, []
    write_atomically(layout.service_file("join", "lock"), "")

    def forked(stream, operation):
        flock(stream, operation)
        inherited.append(os.dup(stream.fileno()))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", forked)
        assert layout.running() == {}
    with locked(layout.service_file("join", "lock"), 0):
        assert list(layout.running()) == ["join"]
    for handle in inherited:
        os.close(handle)


@pytest.mark.parametrize("summoned", [False, True])
def test_an_agent_that_hands_over_is_never_absent(site_of, monkeypatch, summoned):
    layout = site_of().layout
    write_json(
        layout.current / "release.json",
        {"services": {"c": {"module": "m", "env": {}, "settings": {"port": 1}}}},
    )
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    monkeypatch.setattr(os, "execv", lambda *_: None)
    with locked(layout.service_file("c", "lock"), 0):
        agent = supervisor._Supervisor(layout, "c")
        agent._publish(child=7)
        if summoned:
            agent.restart_request.touch()
        agent._hand_over()

    assert layout.running() == {"c": {}}
    now += HANDOVER_WAIT + 1
    assert layout.running() == {}


def test_a_new_agent_does_not_show_the_status_of_the_last(site_of, monkeypatch):
    layout, seen = site_of().layout, []
    write_json(
        layout.current / "release.json", {"services": {"c": {"module": "m", "env": {}, "settings": {}}}}
    )
    write_json(layout.service_file("c", "status"), {"pid": 6, "child": 7})
    monkeypatch.setattr(supervisor._Supervisor, "run", lambda _: seen.append(layout.running()))

    supervisor.supervise(layout, "c")

    assert seen == [{"c": {}}]


def test_a_process_that_ends_while_it_is_listed_hides_no_other(monkeypatch):
    stat = Path.stat

    def ended(path, **options):
        if path.name == "stat":
            raise ProcessLookupError(3, "No such process")
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", ended)
    with tether.Tether(["/bin/sleep", "600"]) as program:
        assert program._keeper in tether.descendants()


def test_a_status_that_is_removed_hides_no_other_port(site_of, monkeypatch):
    site = site_of()
    write_json(site.layout.service_file("b", "status"), {})
    agents = {"a": {"port": 1, "child": 7, "failures": 1}, "b": {"port": 2, "child": 8}}
    monkeypatch.setattr(type(site.layout), "running", lambda _: agents)

    assert own_ports(site.account, None, site.cluster, site.host) == ({1, 2}, set())


def test_a_build_starts_while_another_caller_takes_its_answer(tmp_path):
    shop = Shop(tmp_path)
    (shop.folder / "records").mkdir(parents=True)
    (shop.folder / "records/answer-agent.json").symlink_to("gone")

    assert shop.ensure().changed and shop.says == "one"


def test_a_folder_that_another_host_makes_first_is_kept(site_of, disk, monkeypatch):
    monkeypatch.setattr(os, "chown", lambda *_, **__: write_atomically(disk / "nfs/theirs", "1"))

    ensure_folders(site_of().account, [str(disk / "nfs")], check=False)

    assert sorted(os.listdir(disk)) == ["home", "nfs"] and os.listdir(disk / "nfs") == ["theirs"]


def test_what_another_host_removes_first_is_not_taken_for_the_users(disk, monkeypatch):
    root, is_folder = disk / "ours", owned.is_folder
    for name in ("a/file", "b", "c/file"):
        write_atomically(root / name, "ours")
    owned.seal(root)

    def removed_next(path):
        found = is_folder(path)
        if path.name in ("a", "b"):
            remove(path)
        return found

    monkeypatch.setattr(owned, "is_folder", removed_next)

    assert owned.clear(root, disk / "saved") == [] and not root.exists()
