"""The uploader and the real receiver, joined by a shell instead of ssh."""

import getpass
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.supply.upload import Upload
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.plugin_utils.transfer import Uploader

DATA = random.Random(0).randbytes(9_000_000)
PARCEL = Upload.of("data", [DATA])


class Line:
    def __init__(self, tamper=lambda data: data, prefix=""):
        self.carried, self.tamper, self.prefix = 0, tamper, prefix

    def __call__(self, command, data):
        self.carried += len(data)
        done = subprocess.run(
            self.prefix + command, shell=True, input=self.tamper(data), capture_output=True, check=False
        )
        return {"rc": done.returncode, "stdout": done.stdout.decode(), "stderr": done.stderr.decode()}

    def send(self, folder, *uploads):
        Uploader(self, python=sys.executable, user=getpass.getuser(), stall=10).send(str(folder), uploads)


def test_files_arrive_under_their_hashes_and_are_not_sent_twice(tmp_path):
    small = Upload.of("small", [b"a", b"b"])
    Line().send(tmp_path / "new", PARCEL, small)
    again = Line()
    again.send(tmp_path / "new", PARCEL, small)

    assert {file.name: file.read_bytes() for file in (tmp_path / "new").iterdir()} == {
        PARCEL.sha256: DATA,
        small.sha256: b"ab",
    }
    assert again.carried < 1000


def test_a_cut_transfer_leaves_no_whole_file_and_resumes(tmp_path):
    with pytest.raises(Refusal, match="transfer-failed"):
        Line(lambda data: data[:3_000_000]).send(tmp_path, PARCEL)
    assert not (tmp_path / PARCEL.sha256).exists()

    resumed = Line()
    resumed.send(tmp_path, PARCEL)

    assert (tmp_path / PARCEL.sha256).read_bytes() == DATA
    assert resumed.carried < 6_010_000


@pytest.mark.parametrize("size", [1000, len(DATA), len(DATA) + 1])
def test_a_damaged_part_is_sent_again(tmp_path, size):
    (tmp_path / f"{PARCEL.sha256}.part").write_bytes(bytes(size))
    Line().send(tmp_path, PARCEL)
    assert (tmp_path / PARCEL.sha256).read_bytes() == DATA


def test_a_line_that_always_corrupts_is_refused(tmp_path):
    with pytest.raises(Refusal, match="transfer-corrupt"):
        Line(lambda data: data.replace(DATA[:16], bytes(16))).send(tmp_path, PARCEL)
    assert list(tmp_path.iterdir()) == []


def test_a_disk_that_fills_up_is_named(tmp_path):
    (tmp_path / f"{PARCEL.sha256}.part").symlink_to("/dev/full")
    with pytest.raises(Refusal, match=f"(?s){tmp_path}.*disk-full"):
        Line().send(tmp_path, PARCEL)


@given(st.lists(st.binary(max_size=20)), st.integers(0, 100), st.integers(0, 100))
def test_any_part_of_an_upload_reads_like_the_joined_bytes(parts, offset, length):
    assert Upload.of("any", parts).read(offset, length) == b"".join(parts)[offset : offset + length]
