"""Installs with the product's own functions, in a folder instead of on a host."""

import hashlib
import os
from pathlib import Path

from flodl_modules.module_utils.base.files import read_json, write_atomically, write_json
from flodl_modules.module_utils.base.installed import begin, note_tree
from flodl_modules.module_utils.install.weights import Store
from flodl_modules.module_utils.tasks import libtorch as task
from flodl_modules.module_utils.teardown.task import tear_down
from tests.libtorch.archive import archive_path, small_archive


def contents(disk):
    return {str(path.relative_to(disk)): path.is_file() and path.read_bytes() for path in disk.rglob("*")}


def overwrite_unnoticeably(file):
    """Other content of the same size and time."""
    status = file.stat()
    file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def purge(site, check=False, **options):
    return tear_down(site, purge=True, check=check, **options)


def deliver(site, ckpt_dir, unit="layer-0"):
    store = Store.of(site.account, str(ckpt_dir), site.cluster, site.host, 9100)
    begin(site)
    note_tree(site, store.folder, weights=True)
    write_atomically(store.unit_file("model", unit), "weights")
    written = {str(store.unit_file("model", unit)): {"sha256": hashlib.sha256(b"weights").hexdigest()}}
    ledger = store.folder / "ledger.json"
    write_json(ledger, {"format": 1, "files": {**(read_json(ledger) or {}).get("files", {}), **written}})
    write_atomically(site.layout.log("node-9100"), "started")
    return store.unit_file("model", unit)


def ensure_libtorch(site, mirror, variant="cpu", *, root=None, for_cluster=True, check=False):
    if not archive_path(mirror, variant).exists():  # a second one would have other times, and so another hash
        small_archive(mirror, variant)
    options = {name: spec.get("default") for name, spec in task.ARGUMENTS.items()}
    options |= {"variant": variant, "mirror": str(mirror), "direct": True, "devices": [], "host": site.host}
    options["home"] = str(root or site.layout.flodl_home)
    if for_cluster and not check:
        begin(site)
    return task.run_task(site.account, options, site=site if for_cluster else None, check=check)


def libtorch(*arguments, **options):
    """Returns the variant's folder."""
    return Path(ensure_libtorch(*arguments, **options)["libtorch"]["folder"])
