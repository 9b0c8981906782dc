"""What must be done on one host, from its manifest and its survey, and what `--diff` shows of it."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import yaml

from flodl_modules.module_utils.base.diffs import MASK, SECRET_NAME, Diff, counted, diff_of, some
from flodl_modules.module_utils.base.findings import ERROR, Finding, gb
from flodl_modules.module_utils.base.records import Folder, Manifest, NodeSurvey, Survey, Surveys
from flodl_modules.module_utils.install.release import model_of, pipelines_in, release_name, runs_as_wanted
from flodl_modules.module_utils.install.weights import RAW_BATCH, SUFFIX, unit_of
from flodl_modules.module_utils.model.precision import parse_precision

from ..config import Cluster
from ..config.credentials import masked
from ..supply.models.model import Model
from ..supply.models.shares import Share
from ..supply.requirements import Needs
from .records import HostPlan, Plan

HIDDEN = ("token", "api_key_check", "secrets_check")  # as are all variables, whatever their names
DERIVED = ("format", "key", "placement", "config")  # long, and they follow from the rest
RELEASE_BYTES = 50_000_000  # a release, its logs and some air


@dataclass(frozen=True)
class Work:
    """The difference between what a host should have (`manifest`) and what it has (`survey`)."""

    host: str
    manifest: Manifest
    survey: Survey
    needs: Needs | None = None  # a training host has neither environment nor model
    model: Model | None = None
    draft: Model | None = None
    other_models: Sequence[tuple[Model, Model | None]] = ()  # the same, for the manifest's other pipelines
    shares: Mapping[str, Sequence[Share]] = field(default_factory=dict)  # that each service downloads itself
    no_hub: Sequence[Finding] = ()  # why the probe did not reach the hub

    @property
    def release(self) -> str:
        return release_name(self.manifest)

    @property
    def builds(self) -> bool:
        """Whether the host must build its environment."""
        return self.needs is not None and self.needs.name not in self.survey["environments"]

    def restarts(self, service: str) -> bool:
        wanted, status = service in self.manifest["services"], self.survey["agents"].get(service)
        return wanted and not runs_as_wanted(status, self.manifest, service)

    def found(self, service: str) -> NodeSurvey:
        """What the survey found of this service's weights."""
        return self.survey["nodes"][str(self.manifest["nodes"][service]["port"])]

    def _signature(self, service: str) -> str:
        return model_of(self.manifest, self.manifest["nodes"][service])["signature"]

    def _held(self, service: str) -> Collection[str]:
        return self.found(service)["held"].get(self._signature(service), ())

    def missing_files(self) -> dict[str, list[str]]:
        """The stems of the weight files that each node lacks."""
        return {
            service: missing
            for service, node in self.manifest["nodes"].items()
            if (missing := [stem for stem in node["units"] if stem not in self._held(service)])
        }

    def missing_units(self) -> dict[str, list[str]]:
        """The units to send to each node. One that holds a unit unpacked makes the packed file from that."""
        return {
            service: missing
            for service, stems in self.missing_files().items()
            if (missing := [unit for unit in map(unit_of, stems) if unit not in self._held(service)])
        }

    def _weight_bytes(self, service: str, stems: Collection[str]) -> int:
        """The disk space for these weight files, and for the batch that waits to be packed."""
        node = self.manifest["nodes"][service]
        own = [(self.model, self.draft), *self.other_models][node.get("pipeline", 0)]
        models = {unit: one for one in own if one for unit in one.units}
        precision = parse_precision(node["precision"])
        size = sum(models[unit].file_bytes(unit, precision) for unit in map(unit_of, stems))
        sent = [models[unit].unit_size(unit) for unit in self.missing_units().get(service, ())]
        packs = any(stem != unit_of(stem) for stem in stems)
        waiting = [share.most_unpacked() for share in self.shares.get(service, ()) if packs]
        return size + packs * min(sum(sent), max([RAW_BATCH, *sent, *waiting]))

    def unchecked(self) -> list[str]:
        """The nodes whose own checkpoint has not been hashed as it is now."""
        nodes = self.manifest["nodes"].items()
        return [
            name
            for name, node in nodes
            if not node["checkpoint"].items() <= self.found(name)["checked"].items()
        ]

    def checks(self, *, starts: bool) -> list[dict[str, Any]]:
        """The weight files to hash before the plan is final, for each node.

        These are all files of a service that `starts` anew, else only those in doubt. So a rerun reads
        none, and no service is restarted onto a damaged file.
        """
        checks = []
        for service, node in self.manifest["nodes"].items():
            found, held = self.found(service), self._held(service)
            packs = [stem for stem in node["units"] if stem not in held and unit_of(stem) in held]
            every = starts and self.restarts(service)
            units = [stem for stem in node["units"] if stem in held and (every or stem in found["doubted"])]
            units += map(unit_of, packs)
            checkpoint = [
                name
                for name, sha256 in node["checkpoint"].items()
                if found["checked"].get(name) == sha256 and (every or name in found["doubted"])
            ]
            if units or checkpoint or (found["received"] and service in self.missing_files()):
                unproven = found["unproven"].get(self._signature(service), {})
                place = {
                    "ckpt_dir": node["ckpt_dir"],
                    "port": node["port"],
                    "pipeline": node.get("pipeline", 0),
                }
                hashes = {stem: unproven[stem] for stem in units if stem in unproven}
                checks.append({**place, "units": units, "checkpoint": checkpoint, "unproven": hashes})
        return checks

    def writes(self) -> Iterator[tuple[Folder, PurePosixPath, float]]:
        """Each place that will be written: its survey, the folder that the user named, the bytes."""
        home = self.survey["home"]
        if self.builds or self.release not in self.survey["releases"]:
            size = self.needs.size if self.needs and self.builds else None
            environment = size.wheel_bytes + size.installed_bytes if size else 0
            yield home, PurePosixPath(self.survey["flodl_home"]), environment + RELEASE_BYTES
        for service, stems in self.missing_files().items():
            found = self.found(service)
            yield found, PurePosixPath(found["ckpt_dir"]), self._weight_bytes(service, stems)

    def closed_folders(self) -> list[str]:
        """The folders that root must make or hand over before the service's user can write."""
        folders = []
        for place, named, _ in self.writes():
            existing, path = PurePosixPath(place["existing"]), PurePosixPath(place["path"])
            if not place["writable"] and place["readable"]:
                below = [folder for folder in (path, *path.parents) if existing in folder.parents]
                folders.append(str(named if named in below else below[-1] if below else path))
        return list(dict.fromkeys(folders))

    def obstacles(self) -> Iterator[Finding]:
        """The errors that would stop this work: the survey's own, a full disk, or a closed folder."""
        for finding in map(Finding.from_json, self.survey["findings"]):
            if finding.severity == ERROR:
                yield Finding(finding.code, f"On {self.host}: {finding.cause}", finding.fix)
        if any(self.shares.values()):
            yield from (replace(finding, severity=ERROR) for finding in self.no_hub)
        user = self.survey["user"]
        need: Counter[int] = Counter()
        for place, _, size in self.writes():
            need[place["device"]] += int(size - place["received"])
            if not place["readable"]:
                cause = f"On {self.host}, {place['existing']} is not a folder that {user} may enter."
                yield Finding("bad-folder", cause, "Choose another deploy.home or ckpt_dir.")
        for place, named, _ in self.writes():
            if (size := need.pop(place["device"], 0)) > place["free"]:
                cause = f"{self.host} needs {gb(size)} at {named}, which has {gb(place['free'])} free."
                fix = "Free some space, or move deploy.home or ckpt_dir to a larger disk."
                yield Finding("disk-full", cause, fix)
        existing = {place["existing"] for place, _, _ in self.writes()}
        for folder in self.closed_folders():
            if not self.survey["root"] or folder in existing:
                command = f"sudo install -d -o {shlex.quote(user)} {shlex.quote(folder)}"
                other = "" if self.survey["root"] else " (or set deploy.become: true)"
                fix = f"Have an admin run this{other}: {command}"
                yield Finding("needs-root", f"On {self.host}, {user} may not create {folder}.", fix)

    def _weight_steps(self) -> Iterator[str]:
        units = self.missing_units()
        for service, stems in self.missing_files().items():
            why = self._why_missing(service, stems)
            if service in units:
                verb = "download" if self.shares.get(service) else "send"
                yield f"{verb} {counted(len(units[service]), 'weight file')} to {service}{why}"
            if packed := sum(stem != unit_of(stem) for stem in stems):
                yield f"pack {counted(packed, 'weight file')} for {service}{why * (service not in units)}"
        yield from (f"check the checkpoint of {service}" for service in self.unchecked())

    def _why_missing(self, service: str, stems: Sequence[str]) -> str:
        """A note that names the files which the node had and has lost. Empty for files that are new."""
        active, found = self.survey["manifest"], self.found(service)
        old = active["nodes"].get(service) if active else None
        new = self.manifest["nodes"][service]
        if not (active and old) or old["ckpt_dir"] != new["ckpt_dir"]:
            return ""
        if model_of(active, old) != model_of(self.manifest, new):
            return ""
        lost = [stem + SUFFIX for stem in stems if stem in old["units"]]
        lost += [
            f"{found['ckpt_dir']}/{name}" for name in old["checkpoint"] if not found["checked"].get(name)
        ]
        return f" (lost or damaged: {some(lost)})" if lost else ""

    def to_json(self) -> HostPlan:
        units, files = self.missing_units(), self.missing_files()
        stages = self.release not in self.survey["releases"]
        pending = (
            self.survey["pending"] if self.survey["active"] == self.release else ["activate the new release"]
        )
        name = self.needs.name if self.needs and self.builds else None
        swap = model_changes(self.survey["manifest"], self.manifest)
        steps = {
            "folders": [f"create {folder}" for folder in self.closed_folders()],
            "environment": [remaking("build", name, f"the environment {name}", self.survey)] if name else [],
            "weights": list(self._weight_steps()),
            "release": [remaking("write", self.release, "the release", self.survey), *swap] if stages else [],
        }
        return {
            "manifest": self.manifest,
            "release": self.release,
            "folders": self.closed_folders(),
            "environment": asdict(self.needs) if self.needs and self.builds else None,
            "units": units,
            "files": files,
            "unchecked": self.unchecked(),
            "stage": stages,
            "steps": steps,
            "prepare": [step for some_steps in steps.values() for step in some_steps],
            "activate": pending,
        }


def schedule(works: Mapping[str, Work], surveys: Surveys) -> Plan:
    """Each host's work, and the hosts whose services must change. `surveys` are those of the play's hosts."""
    hosts = {name: work.to_json() for name, work in works.items()}
    changing = [name for name, work in hosts.items() if work["prepare"] or work["activate"]]
    idle = [name for name, survey in surveys.items() if name not in works and survey["installed"]]
    return {"hosts": hosts, "switching": changing + idle}


def model_changes(before: Manifest | None, after: Manifest) -> list[str]:
    """The step that says which models a host that serves now will serve instead. Empty if they stay."""
    if not (before and "model" in before and "model" in after):
        return []
    old, new = (
        {
            (model["name"], model["signature"]): f"the draft model {model['name']}"
            if key == "draft"
            else model["name"]
            for one in pipelines_in(manifest)
            for key, model in (("model", one["model"]), ("draft", one.get("draft")))
            if model
        }
        for manifest in (before, after)
    )
    coming, going = (
        " and ".join(ours[key] for key in ours if key not in others)
        for ours, others in ((new, old), (old, new))
    )
    if coming and going:
        return [
            f"serve another version of {coming}" if coming == going else f"serve {coming} in place of {going}"
        ]
    return [f"also serve {coming}"] if coming else [f"stop serving {going}"] if going else []


def remaking(verb: str, name: str, what: str, survey: Survey) -> str:
    """The step that makes the release or environment `name`, or restores it if it is damaged."""
    damage = survey["damage"].get(name)
    return f"restore {what}: {damage}" if damage else f"{verb} {what}"


def settings_diff(cluster: Cluster, before: Manifest | None, after: Manifest) -> list[Diff]:
    """The difference between two manifests, as YAML with the secrets masked."""
    texts = (
        yaml.safe_dump(masked(_shown(new, old), cluster.tokens), default_flow_style=False, allow_unicode=True)
        if new
        else ""
        for new, old in ((before, before), (after, before))
    )
    return diff_of("the release's settings", *texts)


def _shown(value: Any, old: Any, secret: bool = False) -> Any:
    """`value` with its secrets masked. One that differs from that at its place in `old` is marked as new."""
    if isinstance(value, Mapping):
        olds = old if isinstance(old, Mapping) else {}
        return {
            # Under another name, or `masked` would blank the word "new".
            "cluster token" if key == "token" else "variables" if key == "env" else key: _shown(
                item, olds.get(key), secret or key == "env" or key in HIDDEN
            )
            for key, item in value.items()
            if secret or key not in DERIVED
        }
    if secret and value is not None:
        return MASK if value == old else f"{MASK} (new)"
    if isinstance(value, list):
        return [_argument(item, previous) for previous, item in zip(["", *value], value, strict=False)]
    return value


def _argument(item: Any, previous: Any) -> Any:
    """Hides the value in `--api-key X` and in `--password=X`."""
    if not isinstance(item, str):
        return _shown(item, None)
    name, equals, _ = item.partition("=")
    if equals and SECRET_NAME.search(name.replace("-", "_")):
        return f"{name}={MASK}"
    flag = isinstance(previous, str) and previous.startswith("-") and "=" not in previous
    return MASK if flag and SECRET_NAME.search(previous.replace("-", "_")) else item


def files_diff(place: str, names: list[str]) -> list[Diff]:
    return diff_of(place, "", "".join(f"{name}\n" for name in names))
