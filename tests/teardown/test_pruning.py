"""Old versions go, but never from under what runs."""

import contextlib
import hashlib
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

from flodl_modules.module_utils.base.files import locked, write_atomically, write_json
from flodl_modules.module_utils.base.installed import note_tree
from flodl_modules.module_utils.base.owned import seal
from flodl_modules.module_utils.deploy.written import leftovers, saved_files, tidy
from flodl_modules.module_utils.install.release import activate, release_name
from flodl_modules.module_utils.install.weights import Store, ensure_units
from flodl_modules.module_utils.script.record import Record, Script, ScriptStore

from .support import deliver, libtorch, overwrite_unnoticeably

pytestmark = pytest.mark.slow


def release(site, name, *, nodes=None, join=None):
    manifest = {"cluster": site.cluster, "host": site.host, "services": {}, "model": {"signature": "model"}}
    manifest |= {"nodes": nodes or {}, "environment": name}
    if join:
        manifest["services"]["join"] = {"settings": {"recipe": {}, **join}, "env": {}}
    folder = site.layout.releases / release_name(manifest)
    write_json(folder / "release.json", manifest)
    write_atomically(site.layout.envs / name / "bin/python", "a program")
    (folder / "env").symlink_to(site.layout.envs / name)
    for written in (folder, site.layout.envs / name):
        seal(written)
    activate(site.layout, folder.name)
    return [folder, site.layout.envs / name]


@contextlib.contextmanager
def running(site, service, folder):
    write_json(site.layout.service_file(service, "status"), {"release": folder.name})
    with locked(site.layout.service_file(service, "lock"), 0):
        yield


def left(site, paths):
    tidy(site.layout, site.account, check=False)
    assert leftovers(site.layout, site.account) == []
    return [path for path in paths if path.exists()]


def test_a_node_keeps_its_release_environment_and_weights_for_as_long_as_it_runs(disk, site_of):
    site, versions = site_of(), []
    for name, ckpt_dir in (("one", "old"), ("two", "new"), ("three", "new")):
        node = {"ckpt_dir": str(disk / ckpt_dir), "port": 9100, "units": [name]}
        versions.append([deliver(site, disk / ckpt_dir, name), *release(site, name, nodes={"node": node})])
    never_released = deliver(site, disk / "interrupted")
    one, two, three = versions

    with running(site, "node", two[1]):
        assert left(site, [*one, *two, *three, never_released]) == [*two, *three]
    assert left(site, [*two, *three]) == three


def test_an_old_script_and_its_environment_go_once_their_job_has_ended(site_of):
    site, versions = site_of(), []
    shelf = ScriptStore(site.layout)
    for name in ("one", "two"):
        shelf.write(name, Record(Script("train.py", name, [], name), {"cpu": f"script-{name}"}))
        versions.append([shelf.trees / name, site.layout.envs / f"script-{name}"])
        for folder in versions[-1]:
            folder.mkdir(parents=True)
        versions[-1] += release(site, name, join={"script": name})
    built, output = site.layout.root / "source/work/main.o", site.layout.root / "source/run/model.bin"
    for file in (built, output):
        write_atomically(file, "from the time when it trained with floDl")
    one, two = versions

    with running(site, "join", one[2]):
        assert left(site, [*one, *two, built, output]) == [*one, *two, output]
    assert left(site, [*one, *two]) == two


def test_an_old_libtorch_goes_once_no_job_and_no_other_cluster_uses_it(site_of, tmp_path):
    site, other, mirror = site_of(), site_of("test-b"), tmp_path / "mirror"
    for one in (site, other):
        release(one, "one")
        old = libtorch(one, mirror, "cu126")
    new = libtorch(site, mirror)
    assert left(site, [old, new]) == [old, new]
    libtorch(other, mirror)
    job = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(flush=True); input()"]

    with subprocess.Popen([*job, old / "lib/libtorch.so"], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert left(other, [old, new]) == [old, new]
        process.communicate(b"\n")

    (new / "lib/libtorch.so").write_text("damaged")
    libtorch(other, mirror)
    assert left(other, [old, new, new.with_name("cpu-previous")]) == [new]


def test_a_folder_that_the_user_has_linked_elsewhere_is_not_pruned(disk, site_of):
    site = site_of()
    release(site, "one")
    write_atomically(disk / "mine/python3.13/bin/python", "")
    site.layout.pythons.symlink_to(disk / "mine")
    assert left(site, [disk / "mine/python3.13"]) == [disk / "mine/python3.13"]


def test_pruning_sets_aside_what_was_added_to_an_old_version_or_changed_in_it(disk, site_of, tmp_path):
    site, mirror = site_of(), tmp_path / "mirror"
    nodes = {unit: {"node": {"ckpt_dir": str(disk / unit), "port": 9100, "units": [unit]}} for unit in "ab"}
    weights, variant = deliver(site, disk / "a", "a"), libtorch(site, mirror, "cu126")
    folder, environment = release(site, "one", nodes=nodes["a"])
    edited = [weights, environment / "bin/python", variant / "include/torch/answer.h"]
    added = [folder / "notes", environment / "lib/plugin.py", weights.with_name("tuned.safetensors")]
    for file in edited:
        overwrite_unnoticeably(file)
    for file in added:
        write_atomically(file, "mine")
    mine = {file.name: file.read_bytes() for file in (*edited, *added)}
    deliver(site, disk / "b", "b")
    libtorch(site, mirror)
    release(site, "two", nodes=nodes["b"])

    assert left(site, [weights, variant, folder, environment]) == []

    assert {file.name: file.read_bytes() for file in map(Path, saved_files(site))} == mine


def test_a_repair_sets_aside_a_changed_weight_file_and_not_one_whose_record_was_lost(disk, site_of):
    site = site_of()
    store = Store.of(site.account, str(disk / "models"), site.cluster, site.host, 9100)
    content = safetensors.numpy.save({"weight": numpy.ones(4)})
    sha256, file = hashlib.sha256(content).hexdigest(), store.unit_file("model", "embed")
    note_tree(site, store.folder, weights=True)
    for harm in (lambda: None, store.ledger_file.unlink, lambda: file.write_text("tuned")):
        harm()
        write_atomically(store.incoming / sha256, content)
        assert ensure_units(store, "model", {"embed": sha256}, check=False)

    assert file.read_bytes() == content and [Path(one).read_text() for one in saved_files(site)] == ["tuned"]
