"""A unit that someone has edited outlives its repair and its removal."""

import time

import pytest

from flodl_modules.module_utils.system.unit import UnitFile


def unit(folder, text):
    return UnitFile(folder / "flodl-a.service", f"[Service]\n{text}\n", runtime=folder / "run")


def saved(folder):
    return [file.read_text() for file in sorted(folder.rglob("*.saved-*"))]


@pytest.mark.parametrize("change", [UnitFile.write, UnitFile.remove])
@pytest.mark.parametrize("digest", [True, False], ids=["with a digest", "of the first release"])
def test_only_an_edited_unit_is_set_aside(tmp_path, change, digest):
    old, new = unit(tmp_path, "Nice=1"), unit(tmp_path, "Nice=2")
    for edits in ([], ["Nice=7\n"]):
        old.write() if digest else old.path.write_text(old.text)
        old.link.parent.mkdir(exist_ok=True)
        old.link.symlink_to(old.path)
        assert old.fault() is None and old.diffs() == []
        time.sleep(0.02)  # a tick of the file system's clock
        for edit in edits:
            old.path.write_text(old.path.read_text() + edit)

        change(new)

        assert [text[-7:] for text in saved(tmp_path)] == edits


def test_a_second_drop_in_of_one_name_does_not_replace_the_first(tmp_path):
    drop_in = tmp_path / "flodl-a.service.d/override.conf"
    drop_in.parent.mkdir()
    for text in ("first", "second"):
        drop_in.write_text(text)
        unit(tmp_path, "").write()

    assert (saved(tmp_path), drop_in.with_suffix(".conf.off").read_text()) == (["first"], "second")
