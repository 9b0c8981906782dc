"""Sends a host the files of its release, and has it write the release."""

from __future__ import annotations

from typing import Any

from flodl_deploy.config.script import secret_values
from flodl_deploy.planning.work import settings_diff
from flodl_deploy.supply.models.source import Source
from flodl_deploy.supply.upload import Span, Upload
from flodl_deploy.workloads import app_upload
from flodl_modules.module_utils.base.files import canonical
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.proof import prove
from flodl_modules.module_utils.base.records import Manifest
from flodl_modules.module_utils.install.release import (
    CERTIFICATE,
    CONTROLLER,
    CREDENTIALS,
    RANK_SECRETS,
    TOKEN,
    model_folder,
    pipelines_in,
)
from flodl_modules.plugin_utils.cluster_token import cluster_token, given_certificate
from flodl_modules.plugin_utils.site_action import SiteAction
from flodl_runtime.links.certificates import command_credentials


class ActionModule(SiteAction):
    MODULE = "release"

    def act(self) -> dict[str, Any]:
        if "manifest" in self._task.args:
            return self.on_site()
        if not self.work.get("stage"):
            return {}
        manifest = self.work["manifest"]
        diff = settings_diff(self.cluster, self.survey["manifest"], manifest) if self._task.diff else []
        due = {"changed": True, "steps": self.work["steps"]["release"], "diff": diff}
        if self._task.check_mode:
            return due
        uploads = [app_upload(self.cluster, self.say)]
        uploads += [Upload.of(name, [text.encode()]) for name, text in self._secrets(manifest).items()]
        for position, deployed in enumerate(pipelines_in(manifest) if manifest["model_files"] else ()):
            folder = Source.of_plan(self.cluster, self.say, self.pipeline_at(position))[0].model.folder
            for name, sha256 in deployed["model_files"].items():
                spans = [Span.whole(folder / name)]
                uploads.append(Upload.of(f"{model_folder(position)}/{name}", spans, sha256))
        self.uploader(self.survey).send(self.survey["home"]["incoming"], uploads)
        return due | self.on_site(
            manifest=canonical(manifest), files={upload.name: upload.sha256 for upload in uploads}
        )

    def _secrets(self, manifest: Manifest) -> dict[str, str]:
        if not manifest["token"]:
            return {}
        secrets = {TOKEN: cluster_token(self.cluster, self.variables, self._loader)}
        if self.cluster.traits.has_controller:
            secrets[CREDENTIALS] = canonical(command_credentials(secrets[TOKEN]).to_json())
        if CONTROLLER in manifest["services"] and (own := given_certificate(self.cluster, self._loader)):
            secrets[CERTIFICATE] = canonical(vars(own))
        if "secrets_check" in manifest:  # salted, as the file's hash is an argument of the module
            salt, values = prove(secrets[TOKEN], "secrets-salt"), secret_values(self.cluster)
            secrets[RANK_SECRETS] = canonical({"format": FORMAT, "salt": salt, "values": values})
        return secrets
