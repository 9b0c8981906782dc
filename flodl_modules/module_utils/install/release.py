"""A release: the code, settings and token that a host's services run from.

Its folder never changes once written, and one link says which release is active.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, Mapping, cast

from ..base.account import Account
from ..base.files import digest, remove, sha256_file, staged, write_json
from ..base.findings import refuse
from ..base.layout import FORMAT, Layout, read_stored
from ..base.records import DeployedPipeline, Manifest, ModelVersion, NodeWeights
from .weights import Store, checkpoint_ledger_file, damage_reports

CONTROLLER = "controller"
JOIN = "join"
TOKEN = "token"
CREDENTIALS = "credentials.json"  # with which a deploy asks and steers the controller
CERTIFICATE = "certificate.json"  # the user's own for HTTPS, and its key
RANK_SECRETS = "secrets.json"  # the values of deploy.secrets
SECRETS = (TOKEN, CREDENTIALS, CERTIFICATE, RANK_SECRETS)
SEAL = "seal.json"
_SEALED = {"files": {str: str}}
SCRIPT_ENVIRONMENTS = "script-"  # how their names begin; ScriptStore prunes them
TAKEN_UP = ("stages", "seed", "aliases", "api_key_check")  # the settings that a running controller follows


def release_name(manifest: Manifest) -> str:
    return digest(manifest)


def runs_as_wanted(status: Mapping[str, Any] | None, manifest: Manifest, service: str) -> bool:
    """Whether a running service may be left alone. A `key` digests all that its process depends on."""
    if not status or not status.get("child"):
        return False
    key = manifest["services"][service].get("key")
    return bool(status.get("release") == release_name(manifest) or (key and status.get("key") == key))


def pipelines_in(manifest: Manifest) -> list[DeployedPipeline]:
    """The pipelines that a host has a part in. The manifest's own fields describe the first."""
    return [cast(DeployedPipeline, manifest), *manifest.get("other_pipelines", ())]


def model_of(manifest: Manifest, node: NodeWeights) -> ModelVersion:
    return pipelines_in(manifest)[node.get("pipeline", 0)]["model"]


def model_folder(position: int) -> str:
    """Where a release keeps the small files of that pipeline's model."""
    return f"model-{position + 1}" if position else "model"


def store_of(account: Account, manifest: Manifest, node: NodeWeights) -> Store:
    return Store.of(account, node["ckpt_dir"], manifest["cluster"], manifest["host"], node["port"])


def release_faults(folder: Path) -> list[str]:
    seal = read_stored(folder / SEAL, _SEALED)
    if seal is None:
        return [f"{SEAL} is missing"]
    faults = _changed(folder, seal["files"])
    if faults:
        return faults
    closed = (folder / SEAL).stat().st_mode & 0o077  # the seal shows what modes this disk can keep
    for secret in (folder / name for name in SECRETS):
        if secret.exists() and secret.stat().st_mode & 0o077 > closed:
            faults.append(f"{secret.name} is open to other users")
    environment = (read_stored(folder / "release.json") or {}).get("environment")
    link = folder / "env" if environment else folder / "env/bin/python"
    if not link.is_symlink() or (environment and Path(os.readlink(link)).name != environment):
        faults.append("the link to its Python was changed")
    return faults


def _changed(folder: Path, hashes: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {'was changed' if (folder / name).is_file() else 'is missing'}"
        for name, sha in hashes.items()
        if not (folder / name).is_file() or sha256_file(folder / name) != sha
    ]


def require_intact_settings(settings: Path) -> None:
    """A stage's settings hold the model's config, and the controller's tokenizer lies beside its own."""
    folder = settings.parent
    sealed = (read_stored(folder / SEAL, _SEALED) or {}).get("files", {})
    read = [
        name
        for name in sealed
        if name == settings.name or (name.startswith("model") and settings.stem == CONTROLLER)
    ]
    if faults := _changed(folder, {name: sealed[name] for name in read}):
        cause = f"The release in {folder} is damaged: {faults[0]}."
        raise refuse("release-damaged", cause, "Run `fdl-deploy up`, which writes it again.", permanent=True)


def is_intact(folder: Path) -> bool:
    return not release_faults(folder)


def ensure_release(
    layout: Layout, account: Account, manifest: Manifest, files: Mapping[str, str], *, check: bool
) -> bool:
    """Write the release beside the active one. `files` maps its file names to delivered blobs."""
    folder = layout.releases / release_name(manifest)
    if is_intact(folder):
        return False
    if check:
        return True
    with layout.lock():
        layout.releases.mkdir(mode=0o700, exist_ok=True)
        with staged(folder) as partial:
            for name, blob in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(layout.incoming / blob, partial / name)
                if name in SECRETS:
                    (partial / name).chmod(0o600)
            write_json(partial / "release.json", manifest, 0o600)
            for service in manifest["services"]:
                write_json(partial / f"{service}.json", _settings(layout, account, manifest, service))
            written = [file for file in partial.rglob("*") if file.is_file()]
            hashes = {str(file.relative_to(partial)): sha256_file(file) for file in written}
            sent = {name: blob for name, blob in files.items() if len(blob) == 64}  # under their SHA-256
            if damaged := [blob for name, blob in sent.items() if hashes[name] != blob]:
                for blob in damaged:
                    remove(layout.incoming / blob)
                cause = f"{layout.incoming / damaged[0]} has been damaged since it arrived."
                raise refuse(
                    "transfer-corrupt", cause, "Check the host's disk, and run `fdl-deploy up` again."
                )
            write_json(partial / SEAL, {"format": FORMAT, "files": hashes}, 0o600)
            if manifest["environment"]:
                (partial / "env").symlink_to(os.path.relpath(layout.envs / manifest["environment"], folder))
            else:  # the agent alone needs only the host's own Python
                (partial / "env/bin").mkdir(parents=True)
                (partial / "env/bin/python").symlink_to(manifest["python"])
        for blob in files.values():
            remove(layout.incoming / blob)
    return True


def _settings(layout: Layout, account: Account, manifest: Manifest, service: str) -> dict[str, Any]:
    """A service's settings, with the paths that only this host knows."""
    folder = layout.releases / release_name(manifest)
    settings: dict[str, Any] = {
        **manifest["services"][service]["settings"],
        "format": FORMAT,
        "cluster": manifest["cluster"],
        "release": folder.name,
        "token_file": str(folder / TOKEN),
        "fault_file": str(layout.service_file(service, "fault")),
    }
    if service == JOIN or "check" in manifest["services"][service]:
        return {**settings, "root": str(layout.root)}
    if service == CONTROLLER and "pipelines" not in settings:
        return {**settings, "state_dir": str(layout.state)}
    nodes = _readable(manifest, service)
    files = {name: _weight_files(account, manifest, node) for name, node in nodes.items()}
    settings["integrity"] = _integrity(layout, account, manifest, nodes)
    settings["plan_file"] = str(layout.current / f"{service}.json")
    if service != CONTROLLER:
        return {
            **settings,
            "weights": files.pop(service, []),
            "spare_weights": sorted({file for theirs in files.values() for file in theirs}),
            "fetch_dir": str(layout.fetched / service) if settings.get("fetches") else None,
            "keys_file": str(layout.state / f"keys-{service}.json"),
            "progress_file": str(layout.service_file(service, "progress")),
        }
    pipelines = []
    for position, (one, deployed) in enumerate(zip(settings["pipelines"], pipelines_in(manifest))):
        wanted = one["serve_weights"] and deployed["model"]["signature"]
        held = [name for name, node in nodes.items() if model_of(manifest, node)["signature"] == wanted]
        model = {**one["model"], "dir": str(folder / model_folder(position))}
        pipelines.append({**one, "model": model, "weights": [file for name in held for file in files[name]]})
    paths = {"state_dir": str(layout.state), "certificate_file": str(folder / CERTIFICATE)}
    return {**settings, **paths, "pipelines": pipelines}


def _readable(manifest: Manifest, service: str) -> dict[str, NodeWeights]:
    """The weights that a service may read: the controller its own copies, a stage any of its pipeline's."""
    nodes = manifest["nodes"]
    if service == CONTROLLER:
        return {name: node for name, node in nodes.items() if name.startswith(CONTROLLER)}
    own = nodes[service].get("pipeline") if service in nodes else None
    return {name: node for name, node in nodes.items() if node.get("pipeline") == own}


def _integrity(
    layout: Layout, account: Account, manifest: Manifest, nodes: Mapping[str, NodeWeights]
) -> dict[str, Any]:
    """Where the digests of these nodes' weight files are recorded."""
    stores = [(store_of(account, manifest, node), node["checkpoint"]) for node in nodes.values()]
    return {
        "ledgers": [*(str(store.ledger_file) for store, _ in stores), str(checkpoint_ledger_file(layout))],
        "checkpoint": {str(store.ckpt_dir / name): own[name] for store, own in stores for name in own},
        "reports": str(damage_reports(layout).folder),
    }


def _weight_files(account: Account, manifest: Manifest, node: NodeWeights) -> list[str]:
    store = store_of(account, manifest, node)
    own = [store.unit_file(model_of(manifest, node)["signature"], unit) for unit in node["units"]]
    return [str(file) for file in [*(store.ckpt_dir / name for name in node["checkpoint"]), *own]]


def active_name(layout: Layout) -> str | None:
    return Path(os.readlink(layout.current)).name if layout.current.is_symlink() else None


def activate(layout: Layout, name: str) -> None:
    link = layout.root / "current.next"
    remove(link)
    link.symlink_to(Path(layout.releases.name, name))
    link.replace(layout.current)
