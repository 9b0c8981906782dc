"""Has a builder seal itself. It is told the token's hash alone, to search for."""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.records import Records
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.image.builder import marks
from flodl_modules.plugin_utils.cluster_token import given_token
from flodl_modules.plugin_utils.site_action import ImageAction


class ActionModule(ImageAction):
    TASK_OPTIONS = ("this_machine",)

    def act(self) -> dict[str, Any]:
        self.check_sealable()
        ssh = self.design.join.ssh
        result = self.call(
            "seal",
            **self.site(),
            control=None if self.flag("this_machine") else marks(),
            identity_file=str(ssh.identity_file) if ssh and ssh.identity_file else None,
            sought=[hashlib.sha256(token.encode()).hexdigest() for token in self._tokens()],
            kept=list(self.cluster.image_keeps),
        )
        if not self._task.check_mode:
            Display().display(f"{self.name}: sealed; switch it off and save its disk")
        return result

    def _tokens(self) -> list[str]:
        tokens = [Records.of(self.cluster).token()]
        with contextlib.suppress(Refusal):  # whoever bakes need not have the token
            tokens.append(given_token(self.cluster, self.variables, self._loader))
        return [token for token in tokens if token]
