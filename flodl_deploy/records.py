"""What the control node keeps: its downloads, and what it needs to reach a cluster again."""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import digest, locked, remove, write_atomically, write_json
from flodl_modules.module_utils.base.layout import ABSENT, FORMAT, optional, read_stored
from flodl_modules.module_utils.base.proof import client_key

from .config import Cluster, Ssh

CACHE_LOCK_WAIT = 24 * 3600.0  # its holder gives up by itself when it stops making progress
_LOGIN = {"ssh": ([str], None), "python": (str, None)}
_ACCESS = {  # the first release wrote only the login and the keys
    **_LOGIN,
    **dict.fromkeys(("key", "api_key", "https"), (str, None, ABSENT)),
    "credentials": ({"certificate": str, "key": str, "hosts": str}, ABSENT),
    "origin": ({"files": [str], "route": str, "port": (int, None)}, None, ABSENT),
    "standby": (_LOGIN, ABSENT),
}


def control_home(cluster: Cluster) -> Path:
    """The control node's flodl home: `deploy.home`, or the default where only the hosts can write that."""
    account = service_account(None)
    home = account.flodl_home(cluster.home)
    existing = next(folder for folder in (home, *home.parents) if os.path.exists(folder))
    return home if os.access(existing, os.W_OK) else account.flodl_home(None)


def cache_folder(cluster: Cluster) -> Path:
    return control_home(cluster) / "cache"


def origin_of(cluster: Cluster) -> dict[str, Any]:
    """The files that describe a cluster, and the way that they give to its controller."""
    name, port = (cluster.controller.host, cluster.controller.port) if cluster.controller else ("", None)
    host = cluster.host(name)
    ssh = host.ssh if host and host.ssh else Ssh(name)
    route = digest([str(cluster.ssh_config), ssh.target, ssh.port, list(ssh.options)])
    return {"files": list(map(str, cluster.files)), "route": route, "port": port}


@dataclass(frozen=True)
class Records:
    """The control node's folder for one cluster: its generated token, and how to reach its controller."""

    folder: Path

    @classmethod
    def of(cls, cluster: Cluster) -> Records:
        """The cluster's folder, named after the cluster and its controller's host.

        Unrelated clusters often share both names. If another file has taken that folder for another machine,
        the SSH route is part of the name too.
        """
        controller, ours = cluster.controller.host if cluster.controller else None, origin_of(cluster)
        parent = control_home(cluster) / "clusters" / cluster.name / "control"
        usual, apart = cls(parent / digest(controller)), cls(parent / digest([controller, ours["route"]]))
        if apart.folder.exists():
            return apart
        theirs = (usual.access() or {}).get("origin") or ours
        differs = theirs["route"] != ours["route"] and theirs["files"] != ours["files"]
        return apart if differs and all(map(os.path.isfile, theirs["files"])) else usual

    def for_check(self, scratch: Path) -> Records:
        """A copy for check mode, so that a token which it makes or takes over ends with the run."""
        trial, kept = Records(scratch / self.folder.name), self.token()
        if kept:
            trial.keep_token(kept)
        return trial

    def token(self) -> str | None:
        """The token kept for a file that names none."""
        file = self.folder / "token"
        return file.read_text().strip() or None if file.exists() else None

    def keep_token(self, token: str | None = None, *, replace: bool = False) -> str:
        """Keep this token, or a new one, unless one is kept already."""
        with locked(self.folder / "lock", 30):
            kept = self.token()
            if kept is None or replace:
                kept = token or secrets.token_hex(16)
                write_atomically(self.folder / "token", kept + "\n", 0o600)
        return kept

    def next_token(self) -> str:
        """The token that `--new-token` tries. The kept one stays until a cluster has come up with this."""
        file = self.folder / "token.next"
        with locked(self.folder / "lock", 30):
            if not file.exists() or file.read_text().strip() == self.token():
                write_atomically(file, secrets.token_hex(16) + "\n", 0o600)
            return file.read_text().strip()

    def begin_switch(self) -> None:
        """Save the access record for a rollback. One that an interrupted run has saved stays."""
        if not self._before.exists():
            write_json(self._before, self.access() or {"format": FORMAT}, 0o600)

    def end_switch(self, generated: str | None) -> None:
        """Drop the saved record. `generated` is the token that the cluster now runs with, if we made it."""
        if generated and generated != self.token():
            self.keep_token(generated, replace=True)
        remove(self.folder / "token.next")
        remove(self._before)

    def roll_back(self, token: str, *, generated: bool) -> None:
        """Return the access record to the restored release, whose token is `token`."""
        key, now = client_key(token), self.access()
        if now:
            before = read_stored(self._before, {**_ACCESS, **optional(**_LOGIN)}) or now
            origin = before.get("origin")
            before = before if before.get("key") == key else {}
            self.keep_access(
                now["ssh"],
                now["python"],
                token,
                before.get("api_key"),
                before.get("https"),
                origin,
                now.get("standby"),
            )
        self.end_switch(token if generated else None)

    @property
    def _before(self) -> Path:
        return self.folder / "access.before.json"

    def access(self) -> dict[str, Any] | None:
        """How the last deploy reached the controller, and what commands and API clients need there."""
        return read_stored(self.folder / "access.json", _ACCESS)

    def keep_access(
        self,
        ssh: list[str] | None,
        python: str | None,
        token: str,
        api_key: str | None,
        https: str | None,
        origin: dict[str, Any] | None = None,
        standby: dict[str, Any] | None = None,
    ) -> None:
        """`api_key` is the user's own, if any, and `https` the controller's certificate.

        `standby` has the `host`, `ssh` and `python` of a second controller.
        The token itself is not kept here: nothing in this record admits a host.
        """
        from flodl_runtime.links.certificates import command_credentials

        record = {
            "format": FORMAT,
            "ssh": ssh,
            "python": python,
            "key": client_key(token),
            "credentials": command_credentials(token).to_json(),
            "api_key": api_key,
            "https": https,
            "origin": origin,
            **({"standby": standby} if standby else {}),
        }
        if record != self.access():
            write_json(self.folder / "access.json", record, 0o600)
