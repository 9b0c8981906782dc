"""The last step of a bake: the program that boots a clone, what it knows, and its enabled units.

Nothing here asks systemd, so it works in a chroot or a container build. Nothing is started.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Iterator

from ..base.account import Account
from ..base.files import sha256_file, write_atomically
from ..base.findings import refuse
from ..base.installed import ensure_folders
from ..base.isolate import on_behalf
from ..base.layout import Layout
from ..base.looks import entries
from ..base.owned import SAVED, clear
from ..data.apparmor import FuseProfile
from ..deploy.written import written_in_host
from ..install.release import SCRIPT_ENVIRONMENTS
from ..system.unit import UNLIMITED_MEMLOCK, render
from .record import CREDENTIAL, HOST_PREFIX, NAMES, Image, Places, host_of

UNITS = "etc/systemd/system"
HOST_KEYS_UNIT = "flodl-ssh-host-keys.service"
# Where cloud-init or the distribution makes them, this finds nothing left to do.
_HOST_KEYS = """\
# Written by flodl-deploy. A sealed image has no SSH host keys, and Debian's sshd makes none by itself.
[Unit]
Description=Make the SSH host keys that this machine lacks
ConditionPathExists=/usr/bin/ssh-keygen
ConditionPathExistsGlob=!/etc/ssh/ssh_host_*_key
After=cloud-init.service cloud-init-network.service sshd-keygen.target
Before=ssh.service sshd.service

[Service]
Type=oneshot
ExecStart=/usr/bin/ssh-keygen -A

[Install]
WantedBy=multi-user.target
"""


def ensure_image(
    image: Image, places: Places, account: Account, *, python: str, app: str, check: bool
) -> list[str]:
    """`app` is the SHA-256 of the zipapp, which has been sent if it is new. Returns the changes, in words."""
    mask = os.umask(0o022)
    try:
        return [
            *_ensure_app(places, app, check),
            *_ensure_files(image, places, python, check),
            *_ensure_folders(image, places, account, check),
            *on_behalf(account, lambda: list(_remove_stale(image, check))),
        ]
    finally:
        os.umask(mask)


def has_app(places: Places, sha256: str) -> bool:
    return places.app.is_file() and sha256_file(places.app) == sha256


def _ensure_app(places: Places, sha256: str, check: bool) -> Iterator[str]:
    if has_app(places, sha256):
        return
    if not check:
        sent = places.folder / sha256
        if not sent.is_file():
            raise refuse("no-image", "The agent has not been sent.", "Run the whole playbook.")
        for path, mode in ((places.folder.parent, 0o755), (places.folder, 0o755), (sent, 0o644)):
            path.chmod(mode)
        sent.replace(places.app)
    yield f"write {places.app}"


def _ensure_files(image: Image, places: Places, python: str, check: bool) -> Iterator[str]:
    unit = render(
        f"flodl-deploy agent of cluster {image.cluster}",
        [python, "-I", str(places.app), "boot", image.cluster],
        user="root",
        settings=[UNLIMITED_MEMLOCK, *(f"LoadCredential={CREDENTIAL.format(name)}" for name in NAMES)],
    )
    files = {
        places.record: json.dumps(image.to_json(), indent=1, sort_keys=True) + "\n",
        places.root / UNITS / places.unit: unit,
        places.root / UNITS / HOST_KEYS_UNIT: _HOST_KEYS,
    }
    if image.user != "root":  # or a logout would clear the job's files in /dev/shm
        files[places.root / "var/lib/systemd/linger" / image.user] = ""
    for file, text in files.items():
        if not file.is_file() or file.read_bytes() != text.encode():
            if not check:
                write_atomically(file, text, 0o600 if file == places.record else 0o644)
            yield f"write {file}"
    for name in (places.unit, HOST_KEYS_UNIT):
        link = places.root / UNITS / "multi-user.target.wants" / name
        if not link.is_symlink():
            if not check:
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(Path("/", UNITS, name))
            yield f"enable {name}"


def _ensure_folders(image: Image, places: Places, account: Account, check: bool) -> Iterator[str]:
    """A closed folder keeps a secret safe whatever mode its file is given."""
    if not places.inputs.is_dir() or places.inputs.stat().st_mode & 0o077:
        if not check:
            places.inputs.mkdir(parents=True, exist_ok=True)
            places.inputs.chmod(0o700)
        yield f"create {places.inputs}"
    point = account.expand(image.mount_point) if image.mount_point else None
    # In its own home the user makes the folder, and owns those above it too.
    if point and account.home not in point.parents and ensure_folders(account, [str(point)], check=check):
        yield f"create {point}"
    if point and account.uid != 0:
        yield from FuseProfile(places.root).allow(point, check=check)


def _remove_stale(image: Image, check: bool) -> Iterator[str]:
    """What an earlier bake left, and this one has no use for."""
    wanted = set(map(host_of, image.variants))
    stale = [
        one for one in entries(image.hosts) if one.name.startswith(HOST_PREFIX) and one.name not in wanted
    ]
    for variant, manifest in image.variants.items():
        used = (str(manifest["environment"]), SCRIPT_ENVIRONMENTS)
        stale += [one for one in entries(image.layout(variant).envs) if not one.name.startswith(used)]
    for folder in stale:
        if not check:
            is_host = folder.parent == image.hosts
            written = written_in_host(Layout(folder.resolve())) if is_host else None
            clear(folder, image.hosts.parent / SAVED, written)
        yield f"remove {folder}"
