"""Checkpoints in folders that no two hosts share: real copiers on loopback, with the test as script."""

import contextlib
import io
import random
import shutil
import socket
import threading
import zipfile

import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_runtime.training.copies import folder, leader, snapshots
from flodl_runtime.training.copies.copier import Copier
from flodl_runtime.training.copies.files import Stamp, View
from flodl_runtime.training.copies.peers import Peers
from tests.runtime.rig import until

KEY = "0123456789abcdef"


class Hosts:
    def __init__(self, root):
        self.root, self.copiers, self.said = root, {}, []
        for name in "abc":
            (root / name).mkdir()

    def form(self, names="abc", run="run"):
        """Returns the fault that keeps the ranks from starting, if any."""
        self.cut()
        listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
        self.addresses = [(name, *one.getsockname()) for name, one in listeners.items()]
        orders, self.said = {"key": KEY, "hosts": self.addresses, "run": run, "cohort": new_nonce()}, []
        for place, name in enumerate(names):
            own = {**orders, "place": place}
            self.copiers[name] = Copier(self.root / name, name, listeners[name], own, 60, self.said.append)
        first = self.copiers[names[0]]
        until(lambda: first.fault or all(one.is_restored for one in self.copiers.values()))
        return first.fault

    def end(self, *, clean):
        for copier in self.copiers.values():
            copier.end(clean=clean)
        until(lambda: all(one.is_done for one in self.copiers.values()))
        self.cut()

    def cut(self):
        """As a power cut does. No thread of theirs is left to touch a folder."""
        for copier in self.copiers.values():
            copier.close()
        self.copiers = {}
        until(lambda: not any(thread.name == "copies" for thread in threading.enumerate()))

    def write(self, *files):
        for host, path, data in files:
            (self.root / host / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / host / path).write_bytes(data)

    def hear(self, text):
        until(lambda: any(text in line for line in self.said))

    def copied(self, name):
        until(lambda: any("A second host has" in line and name in line for line in self.said))

    def files(self, host):
        found = (one for one in (self.root / host).rglob("*") if one.is_file() and ".flodl" not in one.name)
        return {str(one.relative_to(self.root / host)): one.read_bytes() for one in found}

    def folders(self, host):
        return sorted(one.name for one in (self.root / host).iterdir() if one.is_dir())

    def aside(self, host):
        return sorted(one.read_bytes() for one in (self.root / host).glob(".flodl-aside-*"))


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    for module, name, value in [(leader, "INTERVAL", 0.05), (leader, "AFTER_FAULT", 0.05)]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(snapshots, "QUIET", 0.3)
    with contextlib.ExitStack() as held:
        found = Hosts(tmp_path)
        held.callback(found.cut)
        yield found


def archive(text):
    """What torch.save writes."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        file.writestr(zipfile.ZipInfo("data.pkl"), text)
    return data.getvalue()


def trainer(step):
    """Each file with its host, in the order of writing."""
    names = [("a", "training_args.bin"), ("a", "optimizer.pt"), *zip("abc", RNG, strict=True)]
    files = [(host, f"checkpoint-{step}/{name}", archive(f"{step}{name}")) for host, name in names]
    return [*files, ("a", f"checkpoint-{step}/trainer_state.json", b'{"global_step": %d}' % step)]


def dcp(step, name="step-{}"):
    shards = [f"__{rank}_0.distcp" for rank in range(3)]
    files = [(host, shard, f"{step}{shard}".encode()) for host, shard in zip("abc", shards, strict=True)]
    files += [("a", ".metadata", " ".join([str(step), *shards]).encode())]
    return [(host, f"{name.format(step)}/{file}", data) for host, file, data in files]


def contents(*checkpoints):
    return {path: data for files in checkpoints for _, path, data in files}


RNG = [f"rng_state_{rank}.pth" for rank in range(3)]


@pytest.mark.parametrize("seed", range(6))
def test_whichever_host_is_lost_amid_a_save_all_find_the_last_whole_checkpoint(hosts, seed):
    chance, checkpoint, lost = random.Random(seed), (trainer, dcp)[seed % 2], "abc"[seed % 3]
    hosts.form()
    hosts.write(*checkpoint(10))
    hosts.copied("-10")
    *written, (host, path, data) = checkpoint(20)[: chance.randint(1, len(checkpoint(20)))]
    written.append((host, path, data[:5]))
    hosts.write(*written)
    for name in "abc":
        (hosts.root / name / path).parent.mkdir(exist_ok=True)

    rest = "abc".replace(lost, "")
    assert not hosts.form(rest)

    for name in rest:
        assert hosts.files(name) == contents(checkpoint(10)) and len(hosts.folders(name)) == 1
        assert hosts.aside(name) == sorted(data for host, _, data in written if host == name)
    assert not hosts.form()  # it returns, with its own half of the save
    assert all(hosts.files(name) == contents(checkpoint(10)) for name in "abc")


def test_a_damaged_record_costs_no_copy_of_a_lost_hosts_file(hosts):
    hosts.form("ab")
    hosts.write(("a", "model.pt", archive("one")))
    hosts.copied("model.pt")
    hosts.cut()
    hosts.write(("b", folder.STATE, b'{"ended": 7}'))

    assert not hosts.form("b")

    assert hosts.aside("b") == [archive("one"), b'{"ended": 7}']
    hosts.hear("was damaged")


def test_what_rank_0_deletes_goes_everywhere_and_what_it_renames_stays(hosts):
    hosts.form()
    for step in (10, 20):
        hosts.write(*dcp(step))
        hosts.copied(f"step-{step}")
    shutil.rmtree(hosts.root / "a/step-10")
    (hosts.root / "a/step-20").rename(hosts.root / "a/best")
    hosts.write(*dcp(30, "step-{}.tmp"))
    (hosts.root / "a/step-30.tmp").rename(hosts.root / "a/step-30")
    hosts.copied("step-30")
    hosts.end(clean=True)

    assert hosts.folders("b") == ["step-20", "step-30"]
    assert len(list((hosts.root / "c").glob(".flodl-copy-*"))) == 2  # of its own shard, and of b's
    hosts.form("bc")
    assert hosts.files("c").items() >= contents(dcp(30)).items()
    assert (hosts.root / "c/step-30").stat().st_mtime > (
        hosts.root / "c/step-20/__2_0.distcp"
    ).stat().st_mtime


@pytest.mark.parametrize("renamed", [False, True])
def test_parts_go_of_a_checkpoint_that_rank_0_has_deleted_before_it_was_seen(hosts, renamed):
    hosts.form()
    hosts.write(*(one for one in dcp(10, "best") if one[0] == "a" and renamed))
    hosts.write(*(one for one in dcp(10) if one[0] != "a"), *dcp(20))
    hosts.copied("step-20")
    hosts.write(*dcp(30))
    hosts.copied("step-30")
    hosts.end(clean=True)

    assert hosts.folders("b") == ["step-10"] * renamed + ["step-20", "step-30"]


def test_a_file_that_is_overwritten_goes_back_to_its_last_whole_version_and_logs_stay(hosts):
    hosts.form()
    logs = [(name, "train.log", name.encode()) for name in "abc"]
    hosts.write(*logs, *((name, "seed", name.encode()) for name in "bc"), ("a", "model.pt", archive("one")))
    (hosts.root / "a/latest").symlink_to("model.pt")
    hosts.copied("model.pt")
    hosts.end(clean=True)
    hosts.form()
    hosts.write(("a", "model.pt", archive("two")[:20]))
    hosts.end(clean=False)

    hosts.form("ac")

    whole = {"model.pt": archive("one"), "latest": archive("one")}
    assert hosts.files("a") == {**whole, "train.log": b"a", "seed": b"b"}
    assert hosts.files("c") == {**whole, "train.log": b"c", "seed": b"c"}
    assert hosts.aside("a") == [archive("two")[:20]] and (hosts.root / "c/latest").is_symlink()


def test_a_file_that_is_open_for_writing_is_unfinished(tmp_path):
    own = folder.Folder(tmp_path, "a")
    with (tmp_path / "weights").open("wb"):
        assert own.view().unfinished == own.view().unfinished == ["weights"]
    with (tmp_path / "weights").open("rb"):
        assert own.view().unfinished == []


@pytest.mark.parametrize("metrics", ["metrics.txt", "history.h5"])
def test_metrics_that_stay_open_do_not_cost_the_checkpoint_beside_them(hosts, metrics):
    hosts.form()
    with (hosts.root / "a" / metrics).open("w"):
        hosts.write(("a", "model.pt", archive("one")))
        hosts.copied("model.pt")
    hosts.end(clean=False)

    hosts.form()

    assert all(hosts.files(name)["model.pt"] == archive("one") for name in "abc")
    assert metrics in hosts.files("a") and not hosts.aside("a")


def test_after_a_crash_a_script_keeps_the_files_that_have_no_copy_yet(hosts, monkeypatch):
    monkeypatch.setattr(snapshots, "QUIET", 3600)
    hosts.form()
    whole = [("a", "model.pt", archive("one")), ("a", "metrics.json", b"[1,")]
    hosts.write(*whole, ("a", "best.pt", archive("one")[:20]))
    hosts.end(clean=False)

    hosts.form()

    assert [hosts.files(name) for name in "abc"] == [contents(whole)] * 3
    assert hosts.aside("a") == [archive("one")[:20]]


@pytest.mark.parametrize("clean", [True, False])
def test_what_the_user_deletes_or_adds_between_runs_is_followed(hosts, clean):
    hosts.form()
    hosts.write(*trainer(10))
    hosts.copied("checkpoint-10")
    hosts.end(clean=clean)
    for name in "abc":
        shutil.rmtree(hosts.root / name / "checkpoint-10")
    hosts.write(("b", "start.pt", b"mine"))

    hosts.form(run="next")

    assert [hosts.files(name) for name in "abc"] == [{"start.pt": b"mine"}] * 3


def test_a_run_does_not_start_over_while_two_hosts_are_away(hosts):
    hosts.form()
    hosts.write(*dcp(10))
    hosts.copied("step-10")

    assert "checkpoint-away" in hosts.form("c")
    assert not hosts.form("bc") and hosts.files("c") == contents(dcp(10))


def test_a_full_disk_is_told_and_costs_no_checkpoint_that_is_at_hand(hosts, monkeypatch):
    hosts.form()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 99, 1))
        hosts.write(("a", "model.pt", archive("one")))
        hosts.hear("checkpoint-no-room")
        assert "checkpoint-no-room" in hosts.copiers["a"].why_not_copying
        assert "checkpoint-no-room" in hosts.form("ab")
    assert not hosts.form("ab") and hosts.files("b") == {"model.pt": archive("one")}


def test_only_the_cohort_is_answered_and_only_from_its_folder(hosts):
    hosts.form()
    (hosts.root / "secret").write_text("secret")
    with pytest.raises(Refusal, match="checkpoint-peer-silent"):
        Peers("another key", hosts.addresses, 60, threading.Event()).call(0, do="look", state=False)
    version = folder.Folder(hosts.root, "a").listing()["secret"]
    with pytest.raises(Refusal, match="outside the checkpoint folder"):
        Peers(KEY, hosts.addresses, 60, threading.Event()).call(
            0, do="read", path="../secret", version=version
        )


def taken(looks):
    """The paths that are copied after each look, which are a second apart. A look gives each path's time."""
    follower, kept, found = snapshots.Snapshots(), {}, []
    for now, times in enumerate(looks):
        files = {path: str(Stamp(1, mtime, 0o644, "a", "")) for path, mtime in times.items()}
        kept = follower.take(now, [View("a", files, copies=kept)], kept)
        found.append(sorted(kept))
    return found


def test_an_unknown_format_waits_for_quiet_and_for_as_many_files_as_before():
    first, slow = {"step1/x": 1, "step1/y": 1}, {"step2/x": 2}
    found = taken([first] * 4 + [slow] * 20 + [{**slow, "step2/y": 3}] * 4)
    assert found == [[]] * 3 + [sorted(first)] * 24 + [["step2/x", "step2/y"]]


def test_a_file_that_never_rests_holds_up_neither_itself_nor_its_folder():
    assert taken([{"model.pt": 1, "metrics.json": step} for step in range(5)])[-1] == [
        "metrics.json",
        "model.pt",
    ]


def copied_beside(other, *, since, saves, seconds, cut_short=False):
    """The times of the copies at the end. From `since` on, `other` is open and changes."""

    def stamp(mtime):
        return str(Stamp(1, mtime, 0o644, "a", ""))

    follower, found = snapshots.Snapshots(), {"model.pt": stamp(0), other: stamp(0)}
    kept = {path: [version] for path, version in found.items()}
    for now in range(1, seconds):
        opened = {other: cut_short} if now >= since else {}
        files = {
            "model.pt": stamp(max(at for at in (0, *saves) if at <= now)),
            other: stamp(now * len(opened)),
        }
        inherited = dict(files.items() & found.items())
        kept = follower.take(now, [View("a", files, inherited, [], [*opened], {}, kept, opened)], kept)
    return {path: Stamp.of(version).mtime for path, (version,) in kept.items()}


def test_a_file_that_was_open_before_a_save_began_is_no_part_of_it():
    assert copied_beside("history.h5", since=1, saves=[10], seconds=15) == {"model.pt": 10}
    assert copied_beside("history.h5", since=10, saves=[10, 20], seconds=25) == {"model.pt": 20}
    assert copied_beside("samples.zip", since=1, saves=[400], seconds=405, cut_short=True) == {
        "model.pt": 400
    }


@pytest.mark.parametrize(("other", "since"), [("adam.pkl", 10), ("adam.pkl", 11), ("adam.pt", 2)])
def test_a_save_waits_for_its_slow_file(other, since):
    found = copied_beside(other, since=since, saves=[10], seconds=100, cut_short=other.endswith(".pt"))
    assert found == {"model.pt": 0, other: 0}
