"""The connected hosts, in the order of their ranks, and whether they would run the same program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from flodl_modules.module_utils.agent.job import AS_DELIVERED
from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse

from ..control.admission import bad_hello
from ..control.membership import Member, Membership
from ..control.window import JoinRules
from ..process import log
from ..protocol import Message, printable
from .messages import HostHello, Report
from .run import TrainingRun

MAX_HOSTS = 1024
LOOK_EVERY = 3.0
_SAME_FILES = (
    "Give every host the same, with `fdl-deploy up`, and remove what does not belong to the program."
)
Files = Mapping[str, str]


def differences(hello: HostHello, files: Files, signature: str, others: Files) -> list[str]:
    """The files in which a host's program differs from another's.

    A signature covers what every host must have. Any other file must be equal only where both list it. So a
    run's output, which its host does not list, is no difference. Nor are two builds of one tree.
    """
    if not (hello.signature and signature) or (hello.signature, files) == (signature, others):
        return []
    unequal = sorted(name for name in files.keys() & others.keys() if files[name] != others[name])
    if hello.signature == signature:
        return [
            name for name in unequal if not (AS_DELIVERED in files[name] and AS_DELIVERED in others[name])
        ]
    return unequal or sorted(files.keys() ^ others.keys()) or ["a large file of the source, or its recipe"]


def departures(hello: HostHello, files: Files, run: TrainingRun) -> list[str]:
    """What keeps a host that has no pin out of a run that is under way."""
    terms = run.terms
    if terms.upgraded:
        return [] if run.ranks_of(hello.host) else ["the release that it began on"]
    settings = (
        ["env, data or deploy.requirements"] if hello.signature and hello.shared not in terms.shared else []
    )
    return differences(hello, files, terms.signature, terms.files) + settings


def are_all_or_none_shared(folders: Sequence[str]) -> bool:
    """By the ids of the hosts' checkpoint folders. A mix means that a mount is missing."""
    return len(set(folders)) == 1 or (len(set(folders)) == len(folders) and all(folders))


def _require_terms(hello: HostHello, files: Files, run: TrainingRun) -> None:
    if found := departures(hello, files, run):
        cause = f"{hello.host} differs from run {run.number}, which keeps its version, in: {some(found)}."
        fix = "It takes part in the next run. `fdl-deploy up --force` begins that now, if an edit is pending."
        raise refuse("wrong-model", cause, fix)


class HostMember(Member):
    """An admitted host: what it would run, and what it last reported."""

    def __init__(self, hello: HostHello, checkpoints: str, joined_at: float, *, in_cohort: bool) -> None:
        super().__init__(hello.host, hello.instance)
        self.hello = hello
        self.host = hello.host
        self.ip = hello.ip  # loopback on the controller's own host, until it has heard of its peers
        self.checkpoints = checkpoints
        self.copy_fault = ""  # why its cohort's checkpoints are not being copied
        self.joined_at = joined_at
        self.report: Report | None = None  # until it has sent one, it is not listed
        self.returns = False  # it left only to dial again
        self.is_stopping = False  # its agent is being shut down, and waits for the script to save
        self.pending: list[str] = []
        self.in_cohort = in_cohort  # it came back to its place in a cohort that trains
        self.files: dict[str, str] = {}
        self.listed = 0
        self.accepted = False  # all its files are here, and agree
        self.looks_at = 0.0
        self.run = hello.run  # the id of the run whose version it keeps
        self._stopping = self._unpinning = ""

    def pin(self, run: str) -> None:
        if self.run != run:
            self.run = run
            self.send("pin", run=run)

    def unpin(self) -> None:
        if self._unpinning != self.run:
            self._unpinning = self.run
            self.send("unpin")

    def stop(self, forming: str, *, save: bool = False) -> None:
        """`save` is for a planned stop: the script gets `deploy.stop_timeout` to end by itself."""
        if self._stopping != forming:
            self._stopping = forming
            self.send("stop", forming=forming, save=save)


class HostMembership(Membership[HostMember]):
    """The connected hosts. One is listed only once it has sent a report."""

    def __init__(self, rules: JoinRules, clock: Callable[[], float], run: Callable[[], TrainingRun]) -> None:
        full = Finding("cluster-full", f"{MAX_HOSTS} hosts have joined.", "Start a second cluster.")
        super().__init__(MAX_HOSTS, full, _log_loss)
        self._rules, self._clock, self._run = rules, clock, run
        self._order = dict.fromkeys(rules.roster)

    def __iter__(self) -> Iterator[HostMember]:
        """In the file's order. Hosts that it does not list follow, in the order of their first admission."""
        self._order |= dict.fromkeys([*(peer.host for peer in self._run().cohort), *self.connected])
        return iter([member for member in map(self.get, self._order) if member])

    def get(self, host: str) -> HostMember | None:
        member = self.connected.get(host)
        return member if member and member.report else None

    async def admit(self, node: Message, origin: str, held: Callable[[], Mapping[str, str]]) -> HostMember:
        """`held` is `Coordinator.held`. It is asked anew after each wait."""
        try:
            hello = HostHello.from_json(node)
        except ValueError as error:
            raise bad_hello(f"sent {error}") from None
        if hello.host not in held():  # one that has left the roster still finishes its run
            self._rules.check_host(hello.host, origin)

        def duplicate(present: HostMember) -> Refusal:
            return _duplicate(hello, f"is already connected, from {present.hello.ip}, and still answers")

        def has_place() -> bool:
            if held().get(hello.host, hello.identity) != hello.identity:
                raise _duplicate(hello, "is another machine's name in the running cohort")
            return hello.host in held()

        await self.claim(hello.host, hello.instance, duplicate, has_place)
        member = HostMember(hello, str(node.get("checkpoints", "")), self._clock(), in_cohort=has_place())
        if not hello.files:
            self._accept(member)
        self.connected[hello.host] = member
        return member

    def _accept(self, member: HostMember) -> None:
        self._compare(member)
        hello, member.accepted = member.hello, True
        self.refusals.forget(hello.host)
        log.info("Admitted %s from %s, with %d rank(s).", hello.host, hello.ip, hello.ranks)

    def _compare(self, new: HostMember) -> None:
        """Refuse a host that differs from the run under way or, with no such run, from the other hosts."""
        run, hello = self._run(), new.hello
        if new.run and (hello.ends or new.run != run.terms.id or not run.is_under_way):
            return  # it is compared when it has dropped that version
        if hello.unable:
            cause = f"{new.host} cannot go on with run {run.number}: {printable(hello.unable, 500)}"
            raise refuse("cannot-resume", cause, f"See `fdl-deploy logs {new.host}`.")
        if new.in_cohort:  # it was compared when it got its place
            return
        if run.is_under_way and not new.run:
            _require_terms(hello, new.files, run)
        folders = {new.host: new.checkpoints}
        for other in self.connected.values():
            if other is new or not other.accepted or other.run not in ("", run.terms.id * run.is_under_way):
                continue
            if not run.is_under_way and (
                found := differences(hello, new.files, other.hello.signature, other.files)
            ):
                self._ask_to_look(other)
                raise refuse(
                    "wrong-model", f"{new.host} differs from {other.host} in: {some(found)}.", _SAME_FILES
                )
            folders[other.host] = other.checkpoints
        if not are_all_or_none_shared(list(folders.values())):
            apart = [host for host, folder in folders.items() if folder != new.checkpoints]
            cause = f"deploy.checkpoint_path is not the same folder on {new.host} as on {some(apart)}."
            fix = "Mount one export there on every host, or on none."
            raise refuse("checkpoint-not-shared", f"{cause} Some hosts share it.", fix)

    def send_off(self, member: HostMember, request: str) -> None:
        """It hangs up when it has read this. Meanwhile its old script must not keep the new one out."""
        member.send("take", request=request)
        if self.connected.get(member.host) is member:
            del self.connected[member.host]

    def _ask_to_look(self, member: HostMember) -> None:
        """Have a host read its files again: it may be the one that the user has corrected."""
        if self._clock() >= member.looks_at:
            member.looks_at = self._clock() + LOOK_EVERY
            member.send("look")

    def _hear_files(self, member: HostMember, files: Mapping[str, str]) -> None:
        member.files.update(
            {sys.intern(printable(name, 200)): sys.intern(files[name][:20]) for name in files}
        )
        member.listed += len(files)
        if member.listed < member.hello.files:
            return
        try:
            self._accept(member)
            member.send("accepted")
        except Refusal as refusal:  # it hangs up when it has read this
            self.refusals.note(member.host, refusal)
            member.send("refused", refusal=refusal.to_json())
            del self.connected[member.host]

    def hear(self, member: HostMember, message: Message) -> None:
        if self.connected.get(member.host) is not member:
            return
        if not member.accepted:
            if message["type"] == "files":
                self._hear_files(member, message["files"])
        elif message["type"] == "report":
            member.report = Report.from_json(message)
            if member.report.stage == "ready":
                member.ip, member.checkpoints = member.report.ip, member.report.checkpoints
        elif message["type"] == "unpinned":
            member.run, member.in_cohort = "", False
            try:
                self._compare(member)
            except Refusal as refusal:
                self.remove(member, refusal.findings[0].cause)
        elif message["type"] == "health":
            self.gpu_faults.hear(member.host, member.host, message["faults"])
        elif message["type"] == "pending":
            member.pending = [printable(what, 200) for what in message["what"][:16]]
            member.copy_fault = printable(" ".join(message.get("copy_fault", "").split()), 500)
        elif message["type"] == "stopping":
            member.is_stopping = True
        elif message["type"] == "leave":
            member.returns = message["returns"] is True
            self.remove(member, printable(message["why"], 300))


def _log_loss(member: HostMember, why: str) -> None:
    log.warning("%s has left: %s.", member.host, why.rstrip("."))


def _duplicate(hello: HostHello, why: str) -> Refusal:
    cause = f"{hello.host} dialled from {hello.ip}, but that name {why}."
    return refuse("duplicate-host", cause, "Give each machine its own name, or stop the other agent.")
