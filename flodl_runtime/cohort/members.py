"""The hosts that are connected, in the order of their admission, and those that were refused."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from flodl_modules.module_utils.findings import Refusal, refuse

from ..handshake import bad_hello
from ..peer import Peer
from ..process import log
from ..protocol import Message, printable
from ..refusals import Refusals
from ..window import Rules
from .messages import Hello, Report

INCUMBENT_TIMEOUT = 2.0
MAX_HOSTS = 1024


class Member(Peer):
    def __init__(self, hello: Hello, checkpoints: str, joined_at: float) -> None:
        super().__init__()
        self.hello = hello
        self.host = hello.host
        self.ip = hello.ip  # loopback on the controller's own host, until it has heard of its peers
        self.checkpoints = checkpoints
        self.joined_at = joined_at
        self.report: Report | None = None  # until it has sent one, it is not listed
        self.returns = False  # it left only to dial again
        self.pending: list[str] = []
        self._stopping = ""

    def stop(self, forming: str) -> None:
        if self._stopping != forming:
            self._stopping = forming
            self.send("stop", forming=forming)


class Members:
    def __init__(self, rules: Rules, clock: Callable[[], float]) -> None:
        self.refusals = Refusals()
        self._rules, self._clock = rules, clock
        self._members: dict[str, Member] = {}

    def __iter__(self) -> Iterator[Member]:
        return (member for member in list(self._members.values()) if member.report)

    def get(self, host: str) -> Member | None:
        member = self._members.get(host)
        return member if member and member.report else None

    async def admit(self, node: Message, origin: str, held: Callable[[], Mapping[str, str]]) -> Member:
        """`held` gives the identity of each host that has a place in a running cohort, connected or not."""
        try:
            hello = Hello.from_json(node)
        except ValueError as error:
            raise bad_hello(f"sent {error}") from None
        if hello.host not in held():  # one that has left the roster still finishes its run
            self._rules.check_host(hello.host, origin)
        while (present := self._members.get(hello.host)) is not None:
            if present.hello.instance != hello.instance and await present.answers(INCUMBENT_TIMEOUT):
                raise _duplicate(hello, f"is already connected, from {present.hello.ip}, and still answers")
            if held().get(hello.host, hello.identity) != hello.identity:
                break
            self.remove(present, "it dialled again")
        seat = held().get(hello.host)
        if seat not in (None, hello.identity):
            raise _duplicate(hello, "is another machine's name in the running cohort")
        member = Member(hello, str(node.get("checkpoints", "")), self._clock())
        if seat is None:  # a host of the cohort was compared when it got its place
            self._compare(member)
        self._members[hello.host] = member
        self.refusals.forget(hello.host)
        log.info("Admitted %s from %s, with %d rank(s).", hello.host, hello.ip, hello.ranks)
        return member

    def _compare(self, new: Member) -> None:
        """Those who are here set the standard."""
        if len(self._members) >= MAX_HOSTS:
            raise refuse("cluster-full", f"{MAX_HOSTS} hosts have joined.", "Start a second cluster.")
        for other in self._members.values():
            signatures = new.hello.signature, other.hello.signature
            if all(signatures) and signatures[0] != signatures[1]:
                raise refuse(
                    "wrong-model",
                    f"{new.host} has a script, requirements or arguments with signature {signatures[0]}; "
                    f"{other.host} has {signatures[1]}.",
                    "Give every host the same, with `fdl-deploy up`. A running job keeps its own to its end.",
                )
            if new.checkpoints != other.checkpoints:
                cause = f"deploy.checkpoint_path is not the same folder on {new.host} as on {other.host}."
                raise refuse("checkpoint-not-shared", cause, "Mount one export there on every host.")

    def hear(self, member: Member, message: Message) -> None:
        if message["type"] == "report":
            member.report = Report.from_json(message)
            if member.report.stage == "ready":
                member.ip, member.checkpoints = member.report.ip, member.report.checkpoints
        elif message["type"] == "pending":
            member.pending = [printable(what, 200) for what in message["what"][:16]]
        elif message["type"] == "leave":
            member.returns = message["returns"] is True
            self.remove(member, printable(message["why"], 300))

    def remove(self, member: Member, why: str) -> None:
        member.drop(why)
        if self._members.get(member.host) is member:
            del self._members[member.host]
            log.warning("%s has left: %s.", member.host, why.rstrip("."))


def _duplicate(hello: Hello, why: str) -> Refusal:
    cause = f"{hello.host} dialled from {hello.ip}, but that name {why}."
    return refuse("duplicate-host", cause, "Give each machine its own name, or stop the other agent.")
