"""API keys: checks them, copies the named ones to the stages, and serves `fdl-deploy key`."""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from flodl_modules.module_utils.base.files import explain_os_error
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.proof import api_key_check, client_key, default_api_key, named_api_key

from ..control.membership import INCUMBENT_TIMEOUT
from ..links.callers import COMMAND, caller_of, require
from ..links.request_log import notes_of
from ..named_keys import DEFAULT, NamedKeys
from ..process import log
from ..protocol import Message
from .cluster.member import StageMember
from .pipelines import Pipelines


class ApiKeyGuard:
    """Checks the API key, which every caller of the OpenAI routes must have."""

    def __init__(self, token: str, own_check: Callable[[], str | None], named: NamedKeys) -> None:
        """`own_check` returns the digest of the user's own key, if one replaces the default."""
        self.named = named
        self._secret = client_key(token)
        self._own_check = own_check
        self._default_check = api_key_check(self._secret, default_api_key(self._secret))

    def holder(self, authorization: str) -> str | None:
        """The name of the key in this header, if that is valid."""
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer":
            return None
        offered = api_key_check(self._secret, key.strip())
        if hmac.compare_digest(offered, self._own_check() or self._default_check):
            return DEFAULT
        name = key.strip().removeprefix("fdl-").rpartition("-")[0]
        issued = self.key_of(name)
        return name if issued and hmac.compare_digest(offered, api_key_check(self._secret, issued)) else None

    def key_of(self, name: str) -> str | None:
        issue = self.named.issues.get(name)
        return named_api_key(self._secret, name, issue.at) if issue and not issue.revoked else None

    def check(self, request: Request) -> str:
        """Refuse a request with no valid key. Returns the key's id: a name may outlast its key."""
        authorization = request.headers.get("authorization", "")
        key = authorization.partition(" ")[2].strip()
        if not (name := self.holder(authorization)):
            cause = "The API key is wrong or revoked." if key else "The request has no API key."
            fix = "Send one that `fdl-deploy key` prints, as `Authorization: Bearer KEY`."
            raise refuse("wrong-api-key", cause, fix, permanent=True)
        caller_of(request).has_key = True
        notes_of(request)["key"] = name
        return api_key_check(self._secret, key)


class KeySharing:
    """Keeps a copy of the named keys on every connected stage, and merges in what is newer in theirs.

    A stage sends its copy before its offer, so no pipeline forms on an older record than its stages'.
    """

    def __init__(self, keys: NamedKeys, pipelines: Pipelines) -> None:
        self.keys, self._pipelines = keys, pipelines

    async def admit(self, node: Message, origin: str) -> StageMember:
        member = await self._pipelines.admit(node)
        self._send([member])
        return member

    def hear(self, member: StageMember, message: Message) -> None:
        if message["type"] == "keys":
            self.merge(message["keys"])
        else:
            self._pipelines.hear(member, message)

    def merge(self, theirs: Mapping[str, Sequence[Any]]) -> None:
        try:
            if not self.keys.merge(theirs):
                return
        except OSError as error:
            log.warning("Cannot store the named keys: %s.", error.strerror)
        self._send(self._pipelines.members)

    async def publish(self) -> None:
        """Send a change, and wait for each stage's next message, so that the change outlives this host."""
        members = self._pipelines.members
        self._send(members)
        await asyncio.gather(*(member.answers(INCUMBENT_TIMEOUT) for member in members))

    def _send(self, members: Sequence[StageMember]) -> None:
        for part in self.keys.parts():
            for member in members:
                member.send("keys", keys=part)


def key_routes(guard: ApiKeyGuard, publish: Callable[[], Awaitable[None]]) -> APIRouter:
    """`publish` sends the keys to the stages."""
    router = APIRouter(prefix="/keys")

    async def change(request: Request, action: Callable[[str], bool], name: str, done: str) -> Response:
        require(request, COMMAND)
        try:
            changed = action(name)
        except OSError as error:
            raise explain_os_error(error) from None
        finally:  # also a change that could not be stored here
            await publish()
        if changed:
            log.info("The key %s was %s.", name, done)
        return JSONResponse({"changed": changed, "key": guard.key_of(name)})

    @router.get("")
    async def names(request: Request) -> Response:
        require(request, COMMAND)
        issues = sorted(guard.named.issues.items())
        return JSONResponse(
            {"keys": [{"name": name, "issued": at, "revoked": gone} for name, (at, gone) in issues]}
        )

    @router.put("")
    async def issue(request: Request, name: str) -> Response:
        return await change(request, guard.named.issue, name, "issued")

    @router.delete("")
    async def revoke(request: Request, name: str) -> Response:
        return await change(request, guard.named.revoke, name, "revoked")

    return router
