"""Asks the host what libtorch it lacks, and sends that from the control node's cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_deploy.records import CACHE_LOCK_WAIT, cache_folder
from flodl_deploy.supply.libtorch import LibtorchCache, origin_of, wanted_by
from flodl_deploy.supply.upload import Span, Upload
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import digest, locked
from flodl_modules.module_utils.base.progress import Meter
from flodl_modules.module_utils.libtorch.ensure import STALL, download_named
from flodl_modules.module_utils.libtorch.origin import Origin
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.recipe import with_case
from flodl_modules.plugin_utils.site_action import SiteAction
from flodl_modules.plugin_utils.transfer import Uploader


def arguments(action: ClusterAction, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The module's arguments, from the file and a task's options. None where no libtorch is asked for."""
    options = _options(action, given)
    if not options.get("variant"):
        return None
    Origin.from_json(options)  # refuses a bad one
    if "archives" not in options and not options.get("direct"):
        options["mirror"] = None  # the host has no use for it, nor for its password
    return options


def _options(action: ClusterAction, task: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in plain(task).items() if value is not None}
    return with_case({"host": action.name, **_from_file(action, given), **given})


def _from_file(action: ClusterAction, given: dict[str, Any]) -> dict[str, Any]:
    if not action.has_file:
        return {}
    host, worker = action.host, action.host.worker
    site = (
        {}
        if "flodl_baking" in action.variables
        else {"cluster": action.cluster.name, "cluster_home": host.home}
    )
    return {
        **site,
        **origin_of(action.cluster).to_json(),
        **({"mirror": None, "wheel": None} if given.keys() & {"mirror", "wheel"} else {}),
        "variant": wanted_by(host),
        "home": worker.path if worker else host.home,
        "devices": plain(worker.local_devices if worker else host.join and host.join.devices),
        # Workers may share one tree, and the launcher goes by each one's `arch`.
        "switch": not (worker and worker.arch and "variant" not in given),
        "env": dict(host.env),
        "stall_timeout": action.cluster.stall_timeout,
    }


class ActionModule(SiteAction):
    def act(self) -> dict[str, Any]:
        options = arguments(self, self._task.args)
        if options is None:
            return {"skipped": True, "msg": "No libtorch is asked for."}
        result = self.call("libtorch", **options)
        if result.get("wants") and not self._task.check_mode:
            origin = Origin.from_json(_options(self, self._task.args))
            result = self._deliver(result["wants"], origin, options)
        if result["changed"] and result["why"]:
            self.say(result["why"])
        return result

    def _deliver(self, wants: dict[str, str], origin: Origin, options: dict[str, Any]) -> dict[str, Any]:
        variant, stall = download_named(wants["variant"]), float(options.get("stall_timeout", STALL))
        assert variant
        cache = (
            cache_folder(self.cluster) if self.has_file else service_account(None).flodl_home(None) / "cache"
        )
        wheels = self.cluster.supply.wheels if self.has_file else None
        archive_cache = LibtorchCache(cache / "libtorch", origin, wheels, stall, self.say)
        archives = archive_cache.archives(variant, wants["platform"])
        uploads = [Upload.of(one.name, [Span.whole(one.path)], one.sha256) for one in archives]
        uploader = Uploader(self._execute, python=wants["python"], user=wants["user"], stall=stall)
        # Two runs must not append to one file on the host.
        with locked(archive_cache.folder / "sending" / digest([self.name, wants["folder"]]), CACHE_LOCK_WAIT):
            meter = Meter(self.say, f"sending libtorch {variant.name}", sum(one.size for one in uploads))
            uploader.send(wants["folder"], uploads, meter.advance)
            self.say(f"unpacking libtorch {variant.name}")
            sent = [{"name": one.name, "sha256": one.sha256} for one in archives]
            return self.call("libtorch", **{**options, "archives": sent})
