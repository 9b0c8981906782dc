"""A clone's boot: it chooses its variant, does what the bake left open, and becomes an ordinary host."""

from __future__ import annotations

import os
import pwd
import re
import secrets
import shutil
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Mapping, NoReturn, Sequence, TypeVar

from ..agent.join import say
from ..base.account import Account
from ..base.address import resolve, source_towards
from ..base.files import canonical, digest, remove, write_atomically, write_json
from ..base.findings import Refusal, refuse
from ..base.isolate import as_refusal
from ..base.layout import APP, FORMAT, Layout, read_stored
from ..base.looks import listed, read
from ..base.owned import clear
from ..base.proof import fingerprint
from ..base.records import Manifest
from ..base.remote import known_hosts_file
from ..install.release import TOKEN, activate, ensure_release, release_name
from ..libtorch.judge import Judge, find_gpus
from ..libtorch.store import Store, precompiled
from ..network.install import ensure_network
from ..network.settings import NetworkSettings, secret_of
from ..system.gpus.devices import DEVICE_VENDORS
from ..system.gpus.gpu import Gpu
from ..system.hardware import usable_cores
from ..system.torch_builds import best_build
from ..system.variants import VARIANTS, Variant, vendor_of
from .record import (
    ADDRESS,
    AS_IT_IS,
    CORES,
    DEVICE,
    NAME,
    PURPOSES,
    Image,
    Inputs,
    Places,
    filled,
    read_inputs,
)

GPU_TIMEOUT = 60.0
NETWORK_WAIT = 30.0
REMIND = 300.0  # seconds after which a fault that lasts is told again

T = TypeVar("T")


def boot(cluster: str) -> NoReturn:
    """Starts as root, who alone may read what the clone was given."""
    os.umask(0o022)
    places = Places(cluster)
    image = _retry(lambda: Image.read(places), pause=30)
    account = _retry(lambda: _account(image.user), pause=2)
    own_key = account.expand(image.identity_file) if image.identity_file else None
    inputs = _retry(lambda: read_inputs(image, places, own_key), pause=1)
    name = inputs.name or _retry(lambda: own_name(places, image.prefix), pause=10)
    secrets = _retry(lambda: _hand_over(places, inputs, account), pause=10)
    if own_key:
        secrets = {**dict.fromkeys(PURPOSES, own_key), **secrets}
    if image.network:
        settings = NetworkSettings.from_json(filled(image.network, {NAME: name}))
        secret = secret_of(str(inputs.token))
        _retry(lambda: ensure_network(settings, secret, wait=NETWORK_WAIT, check=False), pause=2)

    account.assume()
    os.environ.update(HOME=str(account.home), USER=account.name, LOGNAME=account.name)
    os.environ.pop("CREDENTIALS_DIRECTORY", None)
    (service, spec), *_ = next(iter(image.variants.values()))["services"].items()
    os.environ.update({**spec["env"], **inputs.env})
    choice = _retry(lambda: choose(image), pause=10)
    say(f"this is {name}, with variant {choice.variant}: {choice.why}")
    manifest = _retry(lambda: clone_manifest(image, choice, name, inputs), pause=2)
    layout = image.layout(choice.variant)
    _retry(lambda: _lay_out(layout, account, manifest, places.app, secrets, inputs), pause=10)
    command = layout.agent_command(service)
    os.execv(command[0], command)


def _retry(work: Callable[[], T], *, pause: float) -> T:
    """Repeat `work` until it succeeds, and log why it fails: all that a clone lacks may yet arrive."""
    said, said_at = "", 0.0
    while True:
        try:
            return work()
        except (Refusal, OSError) as error:
            text = str(as_refusal(error))
        if text != said or time.monotonic() - said_at > REMIND:
            said, said_at = text, time.monotonic()
            say(text)
        time.sleep(pause)


def _account(user: str) -> Account:
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        cause = f"The image was baked for the user {user}, and this machine has no such user."
        raise refuse("no-such-user", cause, "Bake it with a deploy.user that stays in the image.") from None
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, Path(entry.pw_dir))


def own_name(places: Places, prefix: str | None) -> str:
    """Made at the first boot and then kept. It is random: clones may share a host name and a DMI UUID.

    It belongs to one machine id, so a disk that was copied with a name on it gets a new one with a new id.
    """
    machine = digest(["flodl-deploy identity", read(places.root / "etc/machine-id").strip()])
    record = read_stored(places.identity, {"machine": str, "name": str})
    if record is None or record["machine"] != machine:
        stem = re.sub(r"[^A-Za-z0-9]+", "-", prefix or socket.gethostname().partition(".")[0])
        name = f"{stem[:48].strip('-') or 'clone'}-{secrets.token_hex(4)}"
        record = {"format": FORMAT, "machine": machine, "name": name}
        write_json(places.identity, record)
    return str(record["name"])


def _hand_over(places: Places, inputs: Inputs, account: Account) -> dict[str, Path]:
    """Copies that the service's user may read, and that never reach the disk."""
    texts = {purpose: key + "\n" for purpose, key in inputs.keys.items()}
    if inputs.token:
        texts[TOKEN] = inputs.token
    remove(places.handed)
    places.handed.mkdir(parents=True)
    for name, text in texts.items():
        write_atomically(places.handed / name, text, 0o600)
        os.chown(places.handed / name, account.uid, account.gid)
    return {name: places.handed / name for name in texts}


@dataclass(frozen=True)
class Choice:
    variant: str
    why: str
    device: str = "cpu"  # of a pipeline's stage


def choose(image: Image) -> Choice:
    """The variant that suits this machine, with its libtorch activated. Call it as the service's user."""
    baked = list(image.variants)
    if baked == [AS_IT_IS]:
        return Choice(AS_IT_IS, "the recipe asks for no libtorch")
    manifest = image.variants[baked[0]]
    has_libtorch = "python" in manifest  # it has no environment, and so no torch
    if not has_libtorch and baked == ["cpu"]:
        return Choice("cpu", "it is the only torch build baked")
    judge = Judge(find_gpus(image.devices, {}, GPU_TIMEOUT), {}, GPU_TIMEOUT, from_wheel=True)
    why = f"this machine offers {listed(judge.offered) or 'no GPU'}"
    if has_libtorch:
        return Choice(_activate(image, judge), why)
    # As in a plan, the graphics inside a processor do not count.
    gpus = [one for one in judge.offered if not (one.unified and "model" in manifest)]
    cards = [gpu for gpu in gpus if gpu.vendor == "nvidia"] or gpus
    devices = (device for device, vendor in DEVICE_VENDORS.items() if cards and vendor == cards[0].vendor)
    build = best_build(baked, [gpu.to_json() for gpu in cards])
    if build is None:
        raise _none_fits("torch", baked, cards, [])
    return Choice(build, why, next(devices, "cpu"))


def _activate(image: Image, judge: Judge) -> str:
    variant = libtorch_variant(list(image.variants), judge)
    if variant:
        store = Store.under(Path(image.flodl_home), os.environ)
        judge.examine(precompiled(variant), store.folder / precompiled(variant))
        if store.active() != precompiled(variant):
            store.activate(precompiled(variant))
    if not variant or not judge.offered:  # a driver may yet load, so the choice is not final
        cause = "This machine offers no NVIDIA or AMD GPU, and floDl needs one."
        raise refuse("gpu-missing", cause, "Boot the image on a machine with one, and bake its driver in.")
    return variant.name


def libtorch_variant(baked: Sequence[str], judge: Judge) -> Variant | None:
    """`auto` among those baked. A GPU that none covers is refused, unless the image is for CPUs alone."""
    cards = [gpu for gpu in judge.offered if gpu.vendor == "nvidia"] or judge.offered
    vendor = cards[0].vendor if cards and list(baked) != ["cpu"] else "cpu"
    objections = []
    for variant in (one for one in VARIANTS if one.name in baked and vendor_of(one.folder) == vendor):
        against = judge.objections(variant)
        if not against:
            return variant
        objections.append(against[0].cause)
    if not cards:
        return None
    raise _none_fits("libtorch", baked, cards, objections)


def _none_fits(what: str, baked: Sequence[str], cards: Sequence[Gpu], reasons: Sequence[str]) -> Refusal:
    cause = " ".join([f"The image has {what} {listed(baked)}, and none suits {listed(cards)}.", *reasons])
    fix = "Add one that does to deploy.image.variants, or a newer driver to the image, and bake it again."
    return refuse("no-baked-variant", cause, fix)


def clone_manifest(image: Image, choice: Choice, name: str, inputs: Inputs) -> Manifest:
    template = image.variants[choice.variant]
    values = {NAME: name, DEVICE: choice.device, CORES: usable_cores(Path("/"))}
    if canonical(ADDRESS).strip('"') in canonical(template):
        values[ADDRESS] = _own_address(image.controller or "")
    manifest: Manifest = filled(template, values)
    manifest["token"] = inputs.token and fingerprint(inputs.token)
    for service in manifest["services"].values():  # the clone's own variables are inherited, and must win
        service["env"] = {key: value for key, value in service["env"].items() if key not in inputs.env}
    return manifest


def _own_address(controller: str) -> str:
    if address := next(filter(None, map(source_towards, resolve(controller))), None):
        return address
    cause = f"This machine has no route to {controller}, or cannot resolve it."
    raise refuse("name-unresolved", cause, "Check its network and name servers.")


def _lay_out(
    layout: Layout,
    account: Account,
    manifest: Manifest,
    app: Path,
    secrets: Mapping[str, Path],
    inputs: Inputs,
) -> None:
    """Write and activate the clone's release. Its token and keys are links."""
    release, keys = layout.releases / release_name(manifest), layout.root / "ssh"
    layout.incoming.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(app, layout.incoming / APP)
    ensure_release(layout, account, manifest, {APP: APP}, check=False)
    remove(layout.incoming / APP)
    keys.mkdir(mode=0o700, exist_ok=True)
    for link in (release / TOKEN, *(keys / purpose for purpose in PURPOSES)):
        remove(link)
        if link.name in secrets:
            link.symlink_to(secrets[link.name])
    known = read(known_hosts_file(keys)).splitlines()
    if new := [line for line in inputs.known_hosts if line not in known]:
        write_atomically(known_hosts_file(keys), "".join(f"{line}\n" for line in known + new))
    activate(layout, release.name)
    for old in [folder for folder in layout.releases.iterdir() if folder != release]:
        clear(old, layout.saved)
