"""Origins, and the run manifest."""

import os
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.supply.app import pack
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.source.manifest import parse_manifest

from .support import c_program, snapshot

PUBLISHED = """\
# Written by `fdl publish`.
cwd: app
build: echo >>"$SHOP/count"; cp /bin/echo train
bin: train
args:
- --lr
- 1e-3
- 'no'
origin: file:///srv/train
rustc: rustc 1.90.0
published_epoch: 1700000000
run: 0123
built: true
"""


def test_a_new_tag_rebuilds_and_one_with_the_same_tree_does_not(shop):
    build = "git rev-parse HEAD >commit && make"
    shop.tag("v1")
    cwd = shop.ensure(build).build.cwd
    assert (cwd / "commit").read_text().strip() == shop.git("rev-parse", "HEAD")
    assert not shop.ensure(build, check=True).changed and not shop.ensure(build).changed

    shop.tag("v1", {"main.c": c_program("moved")})
    before = snapshot(shop.folder)
    assert "commit" in shop.ensure(build, check=True).changes and snapshot(shop.folder) == before
    moved = shop.ensure(build)
    assert (shop.says, shop.builds) == ("moved", 2)

    shop.tag("v2")
    assert (shop.ensure(build).build, shop.builds) == (moved.build, 2)


def test_a_pinned_commit_needs_its_origin_only_once(shop):
    shop.tag("v1")
    shop.url = shop.url.replace("v1", shop.git("rev-parse", "HEAD"))
    shop.ensure()
    shop.origin.rename(shop.root / "away")

    assert not shop.ensure().changed and not shop.ensure(check=True).changed


def test_a_ref_that_is_not_there_may_yet_be_pushed(shop, refused):
    shop.tag("v1")
    shop.ensure()
    shop.url += "0"

    refused("ref-missing", 1)
    refused("ref-missing", 1, check=True)
    assert shop.says == "one"


def test_a_password_in_the_url_is_shown_and_stored_nowhere(shop, refused):
    shop.url = "git+https://op:hunter2@127.0.0.1:1/train.git#v1"

    assert "hunter2" not in str(refused("fetch-failed", 1, env={"no_proxy": "*"}))
    assert [
        path for path in shop.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ] == []


def test_a_query_that_git_repeats_is_shown_nowhere_and_closed_to_other_users(shop, refused):
    shop.url = "git+https://127.0.0.1:1/train.git?token=hunter2#v1"

    assert "hunter2" not in str(refused("fetch-failed", 1, env={"no_proxy": "*"}))
    holders = [path for path in shop.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o077) for path in holders] == [("build.log", 0)]


@pytest.mark.parametrize(
    "url",
    [
        "/srv/x",
        "file://srv/x",
        "git+file:///x",
        "git+file:///x#--help",
        "git+file:///x#a:b",
        "rsync://h",
        "ftp://h/x",
    ],
)
def test_a_bad_url_is_permanent(shop, refused, url):
    shop.url = url
    refused("bad-source", 2)


def test_a_source_that_holds_the_build_folder_is_refused(shop, refused):
    shop.url = f"file://{shop.root}"
    refused("bad-source", 2)


def test_files_folders_and_links_may_trade_places(shop):
    outside = shop.root / "outside"
    outside.mkdir()
    (shop.origin / "a").symlink_to(outside)
    shop.write({"b/inner": "", "c": "", os.fsdecode(b"caf\xe9\n"): "odd"})
    cwd = shop.ensure().build.cwd
    (cwd / "b/checkpoint").write_text("mine")
    subprocess.run("rm -r a b c", shell=True, cwd=shop.origin, check=True)
    shop.write({"a/inner": "1", "b": "2", "c/inner": "3"})

    shop.ensure()

    assert [(cwd / name).read_text() for name in ("a/inner", "b", "c/inner")] == ["1", "2", "3"]
    assert [path.read_text() for path in shop.folder.parent.glob("saved/*/source/run/b/checkpoint")] == [
        "mine"
    ]
    assert list(outside.iterdir()) == []
    assert not shop.ensure().changed


def test_the_manifest_wins_and_publishing_the_same_code_again_needs_no_build(shop, refused):
    refused("nothing-published", 1, bin=None)
    shop.write({".fdl-run.yml": PUBLISHED, "app/Cargo.toml": ""})

    first = shop.ensure("false").build
    assert (first.args, first.run, first.cwd.name) == (("--lr", "1e-3", "no"), "0123", "app")
    assert not shop.ensure("true", check=True).changed

    shop.write({".fdl-run.yml": PUBLISHED.replace("0123", "abcd").replace("1e-3", "0.5")})
    assert shop.ensure(check=True).changed
    second = shop.ensure()
    assert (second.changes, shop.says, shop.builds) == (["args", "run"], "--lr 0.5 no", 1)
    assert second.build.identity != first.identity

    shop.write({".fdl-run.yml": "bin: train\nepochs: 3\n"})
    assert '"epochs" is unknown' in str(refused("bad-manifest", 2))


def test_the_zipapp_reads_a_manifest_with_only_the_standard_library(shop):
    shop.write({".fdl-run.yml": PUBLISHED})
    app = shop.root / "app.pyz"
    app.write_bytes(b"".join(pack((), {}).parts))
    code = (
        "import sys, pathlib; sys.path.insert(0, sys.argv[1])\n"
        "from flodl_modules.module_utils.source.manifest import read_manifest\n"
        "print(read_manifest(pathlib.Path(sys.argv[2]), None)['run'], sys.modules['yaml'].__file__)"
    )

    said = subprocess.check_output([sys.executable, "-IS", "-c", code, app, shop.origin], text=True)

    assert said == f"0123 {app}/yaml/__init__.py\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_reads_the_same(encoding):
    saved = PUBLISHED.replace("\n", "\r\n").encode(encoding)
    assert parse_manifest(saved, yaml) == parse_manifest(PUBLISHED.encode(), yaml)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "not a map"),
        ("bin: ~", "names no bin"),
        ("bin: a\nbin: b", "repeated"),
        ("bin: a\nargs: x", "must be a list"),
        ("bin: a\nargs: [[x]]", "must be text"),
        ('bin: "a\\0"', "must be text"),
        ("bin: a\n b: [", "line 2"),
        pytest.param("[" * 600, "nested too deeply", id="deep"),
        pytest.param("#" * 300_000, "larger than", id="large"),
        pytest.param(f"bin: &a {'x' * 9000}\nargs: [{'*a,' * 99}]", "aliases", id="aliases"),
    ],
)
def test_a_bad_manifest_is_refused_with_the_reason(text, why):
    with pytest.raises(Refusal, match=why):
        parse_manifest(text.encode(), yaml)


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=4))
def test_any_arguments_arrive_as_they_were_published(args):
    assert parse_manifest(yaml.safe_dump({"bin": "a", "args": args}).encode(), yaml)["args"] == args


@given(st.integers(0, len(PUBLISHED)), st.binary(max_size=6))
def test_a_damaged_manifest_is_read_or_refused(at, noise):
    try:
        assert parse_manifest(PUBLISHED.encode()[:at] + noise + PUBLISHED.encode()[at:], yaml)["bin"]
    except Refusal as refusal:
        assert refusal.findings[0].code == "bad-manifest"
