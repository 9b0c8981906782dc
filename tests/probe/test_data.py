import os
import shutil

import pytest

from .support import codes, told


def look(machine, path, **request):
    return machine.probe_nodes("cpu", skip_mount=False, data_path=str(path), **request)


def test_a_missing_path_is_an_error_if_given_and_a_warning_by_default(machine):
    report = look(machine, machine.root / "none")

    assert codes(report) == ["data-missing"]
    assert report["data_path"] == {"path": f"{machine.root}/none", "exists": False, "readable": False}
    if not os.path.exists("/flodl/data"):
        assert codes(machine.probe(skip_mount=False), "warning") == ["data-missing"]


def test_a_file_is_no_data_path_and_an_empty_folder_warns(machine):
    assert codes(look(machine, machine.write("file"))) == ["data-unreadable"]

    (machine.root / "empty").mkdir()
    assert codes(look(machine, machine.root / "empty"), "warning") == ["data-empty"]


def test_a_data_source_must_be_mounted_and_not_merely_a_folder(machine):
    folder = machine.write("data/file").parent

    report = look(machine, folder, data_source="sshfs://nas/export")

    assert "sshfs://nas/export" in told(report, "data-not-mounted")


@pytest.fixture
def twins(machine):
    machine.write("a/train/données 1.bin", "x" * 100_000)
    machine.write("a/labels.csv", "1,2")
    shutil.copytree(machine.root / "a", machine.root / "b")
    for name in "ab":
        (machine.root / name / "loop").symlink_to(".")
        (machine.root / name / "dangling").symlink_to("nowhere")
        os.mkfifo(machine.root / name / "pipe")

    def same(**request):
        one, other = (look(machine, machine.root / name, **request)["data_path"] for name in "ab")
        return one["fingerprint"] == other["fingerprint"]

    return same


def test_copies_are_the_same_data_whatever_their_times_and_litter(machine, twins):
    os.utime(machine.root / "b/labels.csv", (0, 0))
    machine.write("b/lost+found/7")

    assert twins()


@pytest.mark.parametrize(
    ("name", "text"), [("labels.csv", "1,3"), ("train/données 1.bin", "x" * 99_999 + "y"), ("train/more", "")]
)
def test_a_changed_byte_or_an_added_file_is_other_data(machine, twins, name, text):
    machine.write(f"b/{name}", text)

    assert not twins()


def test_a_checkpoint_path_takes_a_write_and_keeps_nothing(machine):
    folder = machine.root / "checkpoints"
    assert codes(machine.probe_nodes("cpu", checkpoint_path=str(folder))) == ["checkpoint-unwritable"]

    folder.mkdir()
    assert machine.probe_nodes("cpu", checkpoint_path=str(folder))["checkpoint_path"]["writable"]
    assert not list(folder.iterdir())
