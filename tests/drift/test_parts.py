"""What each module's own function notices, without a host."""

import hashlib
import os
from pathlib import Path

import pytest

from flodl_deploy.cli.common import unified
from flodl_deploy.config import Cluster
from flodl_deploy.planning.work import settings_diff
from flodl_modules.module_utils.base import ledger
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import staged
from flodl_modules.module_utils.base.layout import FORMAT, Layout
from flodl_modules.module_utils.install.release import activate, ensure_release, release_faults, release_name
from flodl_modules.module_utils.install.weights import Store, ensure_units
from flodl_modules.module_utils.system.unit import UnitFile


def rewrite(file):
    """The same size, a minute later."""
    later = file.stat().st_mtime + 60
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, (later, later))


HARMS = {"is missing": Path.unlink, "is truncated": lambda file: os.truncate(file, 1), "was changed": rewrite}


@pytest.mark.parametrize("fault", HARMS)
def test_stamps_name_the_damaged_file_and_pass_over_what_was_added(tmp_path, fault):
    (tmp_path / "lib/__pycache__").mkdir(parents=True)
    for name in ("lib/a.so", "lib/__pycache__/a.pyc"):
        (tmp_path / name).write_text("code")
    taken = ledger.take_stamps(tmp_path)
    (tmp_path / "lib/__pycache__/a.pyc").rename(tmp_path / "lib/added")
    assert ledger.damage(tmp_path, taken) == []
    HARMS[fault](tmp_path / "lib/a.so")
    assert ledger.damage(tmp_path, taken) == [f"lib/a.so {fault}"]


@pytest.mark.parametrize("fault", HARMS)
def test_a_weight_file_is_judged_unread_and_replaced_beside_its_reader(tmp_path, fault, monkeypatch):
    store = Store(tmp_path, tmp_path / "store")
    store.incoming.mkdir(parents=True)
    sha256 = hashlib.sha256(b"weights").hexdigest()

    def ensure(check):
        (store.incoming / sha256).write_text("weights")
        return ensure_units(store, "model", {"embed": sha256}, check=check)

    ensure(False)
    file = store.unit_file("model", "embed")
    with file.open() as reader:
        HARMS[fault](file)
        with monkeypatch.context() as unread:
            unread.setattr("flodl_modules.module_utils.base.digests.read_blocks", None)
            assert store.held() == {} and ensure(True)
        assert ensure(False)
        assert os.fstat(reader.fileno()).st_ino != file.stat().st_ino
    assert store.held() == {"model": ["embed"]} and not ensure(True) and file.read_text() == "weights"


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda folder: (folder / "release.json").write_text("{}"), "release.json was changed"),
        (lambda folder: (folder / "token").unlink(), "token is missing"),
        (lambda folder: (folder / "token").chmod(0o644), "token is open to other users"),
        (lambda folder: (folder / "env").unlink(), "the link to its Python was changed"),
        (lambda folder: (folder / "seal.json").write_text("{}"), "seal.json is missing"),
    ],
)
def test_a_release_is_restored(tmp_path, harm, fault):
    layout, manifest = Layout(tmp_path), {"format": FORMAT, "services": {}, "environment": "cpu"}
    folder = layout.releases / release_name(manifest)

    def ensure(check):
        layout.incoming.mkdir(exist_ok=True)
        (layout.incoming / "blob").write_text("secret")
        return ensure_release(layout, service_account(None), manifest, {"token": "blob"}, check=check)

    ensure(False)
    activate(layout, folder.name)
    harm(folder)
    assert ensure(True) and release_faults(folder) == [fault]
    assert layout.manifest() == (None if "release.json" in fault else manifest)
    assert ensure(False) and not ensure(True) and layout.manifest() == manifest


def test_a_folder_that_is_replaced_is_never_absent(tmp_path, monkeypatch):
    target, seen = tmp_path / "env", []
    target.mkdir()
    monkeypatch.setattr(Path, "rename", lambda *_: seen.append(target.exists()))
    with staged(target) as partial:
        (partial / "new").write_text("")
    assert all(seen) and (target / "new").exists() and os.listdir(tmp_path) == ["env"]


def test_a_drop_in_is_set_aside_and_a_policy_for_all_our_units_stays(tmp_path):
    unit = UnitFile(tmp_path / "etc/flodl-a.service", "[Service]\n", runtime=tmp_path / "run")
    assert unit.fault() == "is missing"
    files = [tmp_path / name / "x.conf" for name in ("run.control/flodl-a.service.d", "etc/flodl-.service.d")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text('[Service]\nEnvironment="A=hush" \\\n B=hush\nExecStart=curl https://me:hush@nas/\n')
    unit.path.write_text(unit.text)
    assert unit.fault() == "has the drop-in x.conf and is disabled"
    shown = unified({"diff": unit.diffs()})
    assert '-Environment="A=***' in shown and "hush" not in shown
    unit.write()
    assert unit.fault() == "is disabled" and files[0].with_suffix(".conf.off").exists() and files[1].exists()


def test_the_settings_show_that_a_secret_changed_and_never_what_it_is():
    def manifest(secret, steps):
        recipe = {"args": ["--hf-token", secret, f"--password={secret}", "--steps", steps]}
        recipe["source"] = {"from_": f"git+https://{secret}@example.org/train#v1"}
        return {
            "token": secret,
            "services": {"join": {"env": {"A": secret, "B": "hush"}, "settings": recipe}},
        }

    diff = settings_diff(Cluster(Path()), manifest("hush-1", "10"), manifest("hush-2", "20"))
    shown = unified({"diff": diff})
    added = [line[1:].strip() for line in shown.splitlines() if line.startswith("+") and line[1] != "+"]
    assert "hush" not in str(diff)
    assert added == ["cluster token: '******** (new)'", "- '20'", "A: '******** (new)'"]
