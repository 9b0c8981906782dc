"""Mirrors and networks that misbehave, and installers that die or meet."""

import socket
import threading

import pytest

from flodl_modules.module_utils.base.files import locked
from flodl_modules.module_utils.libtorch.origin import Origin
from flodl_modules.module_utils.libtorch.store import take_turn

from .archive import small_archive
from .faults import kill_rounds, start_install
from .support import refused, visible

pytestmark = pytest.mark.slow
DENIED = b"<Error><Code>AccessDenied</Code></Error>"


def test_f21_a_zip_cut_halfway_is_not_activated_and_the_rerun_fetches_again(ensure, mirror, store):
    file = small_archive(mirror.folder)
    file.write_bytes(file.read_bytes()[:18_000])
    assert not refused("libtorch-damaged-archive", ensure).permanent
    assert visible(store) == []
    small_archive(mirror.folder)
    assert ensure().active.name == "precompiled/cpu"


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ((403, "application/xml", DENIED), "download-denied"),
        ((200, "text/html", b"<html>Sign in</html>"), "libtorch-not-an-archive"),
        ((503, "text/html", b"later"), "download-failed"),
    ],
)
def test_f22_an_answer_that_is_no_zip_gives_url_and_status_and_caches_nothing(
    ensure, mirror, store, answer, code
):
    mirror.answer = answer
    refusal = refused(code, ensure)
    assert f"{mirror.url}/cpu/libtorch-shared-with-deps-2.10.0%2Bcpu.zip " in str(refusal)
    assert f" {answer[0]}" in str(refusal) and not refusal.permanent
    assert visible(store) == []


def test_dropped_connections_cost_no_byte_twice(ensure, mirror):
    size, mirror.cut_every = small_archive(mirror.folder).stat().st_size, 12_000
    assert ensure().active and mirror.sent == size + 200


@pytest.mark.parametrize("then", ["resumed", "no ranges", "replaced", "damaged here"])
def test_the_run_after_a_cut_download_converges(ensure, mirror, store, then):
    size, mirror.budget = small_archive(mirror.folder).stat().st_size, 20_000
    refused("download-failed", ensure)
    assert ensure(None).active is None
    mirror.budget, mirror.ranges = None, then != "no ranges"
    if then == "replaced":
        small_archive(mirror.folder, padding=30_000)
    if then == "damaged here":
        next(store.glob(".download-cpu/*.part")).write_bytes(bytes(10_000))
    assert ensure().active and visible(store) == [".active", ".checksums.json", "precompiled/cpu"]
    assert then != "resumed" or mirror.sent == size + 400


def test_a_silent_server_times_out(ensure):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        origin = Origin(f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "timed out" in str(refused("download-failed", ensure, origin=origin, stall=0.2))


def test_a_proxy_is_used_and_a_password_is_sent_but_never_shown(ensure, mirror, store, monkeypatch):
    monkeypatch.setenv("http_proxy", mirror.url)
    origin = Origin("http://op:s%40cret@127.0.0.1:9")
    assert "cret" not in str(refused("download-denied", ensure, origin=origin))
    small_archive(mirror.folder)
    assert ensure(origin=origin).active
    target, headers = mirror.requests[-1]
    assert target.startswith("http://127.0.0.1:9/cpu/") and headers["Authorization"] == "Basic b3A6c0BjcmV0"


def test_two_installs_at_once_download_once(ensure, mirror, store):
    size, mirror.pause = small_archive(mirror.folder).stat().st_size, 0.3
    installers = [start_install(store.parent, mirror.url) for _ in range(2)]
    assert [installer.wait(120) for installer in installers] == [0, 0]
    assert mirror.sent == size + 200 and not ensure().changed


def test_a_waiter_outlasts_a_holder_that_works_but_not_one_that_is_stuck(tmp_path):
    lock, held, done = tmp_path / "lock", threading.Event(), threading.Event()

    def hold():
        with take_turn(lock, print, 0.04) as turn:
            held.set()
            while not done.wait(0.02):
                turn.beat()

    threading.Thread(target=hold).start()
    held.wait()
    threading.Timer(3, done.set).start()
    with take_turn(lock, print, 1):
        assert done.is_set()
    with locked(lock, 1):
        refused("busy", take_turn(lock, print, 0.05).__enter__)


def test_kills_never_leave_a_broken_active_variant_and_the_next_run_converges(tmp_path, mirror):
    small_archive(mirror.folder, padding=3_000_000, files={f"libtorch/include/{n}.h": "" for n in range(300)})
    mirror.pause = 0.02
    phases = kill_rounds(tmp_path / "work", mirror, rounds=4)
    assert len(phases) == 4
