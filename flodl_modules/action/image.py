"""Sends a builder the agent, and has it install what boots a clone."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from flodl_deploy.records import Records
from flodl_deploy.workloads import app_upload
from flodl_modules.module_utils.base.files import canonical
from flodl_modules.module_utils.base.looks import listed
from flodl_modules.module_utils.image.record import Image, Places
from flodl_modules.plugin_utils.site_action import ImageAction


class ActionModule(ImageAction):
    TASK_OPTIONS = ()

    def act(self) -> dict[str, Any]:
        has_token = bool(self.cluster.tokens) or "flodl_token" in self.variables
        image = self.design.image(self.builder, has_token=has_token)
        app = app_upload(self.cluster, self.say, check=self._task.check_mode)
        if not self.builder["has_app"] and not self._task.check_mode:
            self.uploader({**self.builder, "user": "root"}).send(str(Places(image.cluster).folder), [app])
        result = self.call(
            "image", image=canonical(image.to_json()), app=app.sha256, python=self.builder["python"]
        )
        notes = self._notes(image, has_token)
        Display().display("; ".join([f"{self.name}: baked with {listed(image.variants)}", *notes]))
        return {**result, "variants": list(image.variants), "notes": notes}

    def _notes(self, image: Image, has_token: bool) -> list[str]:
        inputs = Places(image.cluster).inputs
        awaited = dict.fromkeys("token" if name == "token" else "key" for name in image.awaits)
        notes = [f"A clone waits for {' and '.join(str(inputs / name) for name in awaited)}."] * bool(awaited)
        if "token" in awaited and not has_token and self.cluster.traits.has_controller:
            notes.append(f"`fdl-deploy up` keeps the token in {Records.of(self.cluster).folder / 'token'}.")
        return notes
