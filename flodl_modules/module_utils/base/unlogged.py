"""A module whose options stay out of the host's system log."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule


class UnloggedModule(AnsibleModule):
    """`env` or a URL may hold secrets, and no_log would blank each of its values out of the result too."""

    def log(self, msg: str, log_args: Any = None) -> None:
        pass
