"""From an archive to an active variant."""

import os
import stat
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.libtorch.archive import Archive, BadArchive
from flodl_modules.module_utils.libtorch.origin import Origin
from flodl_modules.module_utils.system.variants import variant_named

from .archive import library, small_archive
from .support import card, refused, snapshot, visible, wheel

LIBRARY = "libtorch/lib/libtorch.so"
OTHER = "int torch_answer(void) { return 43; }"


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


def test_it_lands_in_flodls_layout_and_a_second_run_touches_nothing(ensure, mirror, store):
    small_archive(mirror.folder, "cu126", files={link("libtorch/lib/libtorch.so.2"): "libtorch.so"})
    said = []
    first = ensure("auto", [card("sm_61")], say=said.append)
    assert first.changed and first.active.folder == store / "precompiled/cu126"
    assert mirror.requests[0][0] == "/cu126/libtorch-shared-with-deps-2.10.0%2Bcu126.zip"
    assert [line.split()[0] for line in said[:2]] == ["downloading", "unpacking"]
    assert visible(store) == [".active", ".checksums.json", "precompiled/cu126"]
    assert (store / ".active").read_text() == "precompiled/cu126\n"
    assert (first.active.folder / ".arch").read_text() == (
        "cuda=12.6\ntorch=2.10.0\narchs=5.0 6.0 7.0 7.5 8.0 8.6 9.0\nsource=precompiled\nvariant=cu126\n"
    )
    assert os.readlink(first.active.folder / "lib/libtorch.so.2") == "libtorch.so"
    before, asked = snapshot(store), len(mirror.requests)
    second = ensure("auto", [card("sm_61")])
    assert not second.changed and second.active == first.active
    assert snapshot(store) == before and len(mirror.requests) == asked


def test_going_back_to_the_previous_variant_downloads_nothing(ensure, mirror, store):
    small_archive(mirror.folder), small_archive(mirror.folder, "cu128")
    cpu, cuda = ensure().active, ensure("cu128").active
    mirror.requests.clear()
    assert ensure(check=True).changes == ("activate libtorch precompiled/cpu",)
    assert not ensure(switch=False).changed and ensure(None).active == cuda
    assert ensure().active == cpu == ensure(None).active
    assert cpu.identity != cuda.identity and not mirror.requests


def test_a_case_has_its_own_pointer(ensure, mirror, store):
    small_archive(mirror.folder)
    ensure(env={"FDL_LIBTORCH_CASE": "x"})
    assert (store / ".active.x").exists() and ensure(None).active is None


@pytest.mark.parametrize("exchange", [True, False])
def test_another_version_is_replaced_and_kept(ensure, mirror, store, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr("flodl_modules.module_utils.libtorch.store.exchange", lambda *paths: False)
    small_archive(mirror.folder)
    folder = ensure().active.folder
    (folder / "build-version").write_text("2.10.01+cpu\n")
    assert ensure().changes == ("install libtorch precompiled/cpu (it is version 2.10.01+cpu)",)
    assert (folder / "build-version").read_text() == "2.10.0+cpu\n"
    assert (store / "precompiled/cpu-previous/build-version").read_text() == "2.10.01+cpu\n"


def test_a_damaged_variant_is_repaired(ensure, mirror):
    small_archive(mirror.folder, files={"libtorch/lib/libextra.so": library()})
    good = ensure().active
    folder = good.folder
    os.utime(folder / "lib/libextra.so", (0, 0))
    due = ensure(check=True)
    assert "libextra.so was changed" in due.changes[0] and due.identity == good.identity
    assert ensure().active == good and not ensure(check=True).changed
    (folder / "lib/libextra.so").unlink()
    assert ensure().changed and (folder / "lib/libextra.so").exists()
    (folder / "lib/libtorch.so").write_bytes(bytes(len(library())))
    assert ensure().changed and (folder / "lib/libtorch.so").read_bytes() == library()


def test_what_flodl_installed_counts_as_installed(ensure, mirror, store):
    with zipfile.ZipFile(small_archive(mirror.folder)) as zipped:
        zipped.extractall(store / "precompiled")
    (store / "precompiled/libtorch").rename(store / "precompiled/cpu")
    assert ensure().changes == ("write precompiled/cpu/.arch", "activate libtorch precompiled/cpu")
    assert not ensure().changed and not mirror.requests


@pytest.mark.parametrize(
    "source",
    [
        "extern int absent; int torch_answer(void) { return absent; }",
        "void _exit(int); __attribute__((constructor)) static void start(void) { _exit(3); }",
    ],
)
def test_a_library_that_does_not_load_is_never_activated(ensure, mirror, store, source):
    small_archive(mirror.folder)
    good = ensure().active
    small_archive(mirror.folder, "cu128", files={LIBRARY: library(source)})
    assert refused("libtorch-unloadable", ensure, "cu128").permanent
    assert ensure(None).active == good and os.listdir(store / "precompiled") == ["cpu"]
    small_archive(mirror.folder, "cu128")
    assert ensure("cu128").active.name == "precompiled/cu128"


def test_a_given_hash_is_enforced_and_a_new_one_reinstalls(ensure, mirror, store):
    first = sha256_file(small_archive(mirror.folder))
    refusal = refused("libtorch-checksum", ensure, origin=Origin(mirror.url, None, {"cpu": ["0" * 64]}))
    assert first in str(refusal) and visible(store) == []
    old = ensure(origin=Origin(mirror.url, None, {"cpu": [first.upper()]})).active
    second = sha256_file(small_archive(mirror.folder, files={LIBRARY: library(OTHER)}))
    new = ensure(origin=Origin(mirror.url, None, {"cpu": [second]}))
    assert new.changed and new.active.identity != old.identity


def test_without_a_given_hash_the_first_one_holds(ensure, mirror, store):
    first = sha256_file(small_archive(mirror.folder))
    (ensure().active.folder / "build-version").unlink()
    small_archive(mirror.folder, files={LIBRARY: library(OTHER)})
    assert f"{first}, as recorded" in str(refused("libtorch-checksum", ensure))


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"libtorch/../../out": "x"}, "libtorch-unsafe-archive"),
        ({link("libtorch/up"): "../.."}, "libtorch-unsafe-archive"),
        ({"libtorch/build-version": "2.7.1+cpu"}, "libtorch-wrong-archive"),
        ({"libtorch/build-version": "2.10.0+cu128"}, "libtorch-wrong-archive"),
    ],
)
def test_a_wrong_or_unsafe_archive_leaves_nothing(ensure, mirror, store, files, code):
    small_archive(mirror.folder, files=files)
    refused(code, ensure)
    assert visible(store) == []


def test_a_full_disk_is_named_before_it_fills(ensure, mirror, monkeypatch):
    small_archive(mirror.folder)
    monkeypatch.setattr("flodl_modules.module_utils.libtorch.archive.free_bytes", lambda path: 1000)
    refused("disk-full", ensure)
    refused("disk-full", ensure, origin=Origin(str(mirror.folder)))


def test_a_damaged_zip_is_refused_or_reads_as_the_whole_one(tmp_path):
    path = small_archive(tmp_path, padding=10, files={LIBRARY: "short"})
    whole = path.read_bytes()

    @settings(max_examples=300)
    @given(st.integers(0, len(whole) - 1), st.integers(0, 255), st.booleans())
    def check(at, byte, cut):
        path.write_bytes(whole[:at] + bytes([byte]) + (b"" if cut else whole[at + 1 :]))
        archive = Archive(path, path.name, "", "it")
        try:
            archive.test(lambda size: None)
            assert archive.build(variant_named("cpu"), "2.10.0") == "2.10.0+cpu"
        except BadArchive as refusal:
            assert refusal.findings[0].fix

    check()


def test_a_wheel_gives_its_libraries_with_nvidias_and_no_python(ensure, tmp_path):
    file = wheel(tmp_path / "w", "torch", "2.11.0+cu128", files={"torch.libs/libblas-1f.so.0": "blas"})
    wheel(tmp_path / "w", "nvidia_cublas_cu12", "12.8", files={"nvidia/cublas/lib/libcublas.so.12": "cublas"})
    origin = Origin(wheel=str(file))
    folder = ensure("cu128", origin=origin).active.folder
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["build-version", "include", "lib"]
    assert sorted(os.listdir(folder / "lib")) == ["libblas-1f.so.0", "libcublas.so.12", "libtorch.so"]
    assert (folder / "build-version").read_text() == "2.11.0+cu128\n"
    assert not ensure("cu128", origin=origin).changed
    refused("libtorch-wrong-archive", ensure, "cpu", origin=origin)
    foreign = wheel(tmp_path / "w", "torch", "2.11.0+cpu", "s390x")
    refused("libtorch-wrong-archive", ensure, origin=Origin(wheel=str(foreign)))
    refused("libtorch-archive-missing", ensure, origin=Origin(wheel="2.11.0"))


@pytest.mark.parametrize("place", ["cpu/{}", "libtorch/cpu/{}", "{}"])
def test_a_folder_serves_as_people_fill_it(ensure, tmp_path, place):
    file = small_archive(tmp_path / "made")
    os.renames(file, tmp_path / "my mirror" / place.format(file.name.replace("+", "%2B")))
    assert ensure(origin=Origin((tmp_path / "my mirror").as_uri())).active.vendor == "cpu"
    refused("libtorch-archive-missing", ensure, "cu128", origin=Origin(str(tmp_path / "my mirror")))
