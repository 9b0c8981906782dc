"""What a host tells its controller of its ranks: their output, progress, stacks and files."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import http.client
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

from flodl_modules.module_utils.agent.job import Job
from flodl_modules.module_utils.agent.offer import current_token
from flodl_modules.module_utils.agent.output import Sink
from flodl_modules.module_utils.agent.ranks import Ranks
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.isolate import as_refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.tls import SERVER_NAME, anonymous_context

from ..links.credentials import host_credentials
from ..process import log, spawn
from ..protocol import Message
from .backlog import Backlog
from .intake import Intake
from .messages import ANSWER_STALL, TICKET
from .outputs import STILL_HERE, Outputs, line
from .processes import sample, spy
from .progress import Progress

Send = Callable[..., None]
MOST_ARGUMENTS = 4000  # characters


class Reporter:
    """It answers in threads, so a file system that hangs does not cost the host its place."""

    def __init__(self, layout: Layout, origin: str, intake: Intake) -> None:
        self._layout, self._origin, self._intake = layout, origin, intake
        self._backlog, self._outputs = Backlog(), Outputs(layout)
        self._watched: tuple[Ranks, Progress] | None = None
        self._looking = threading.Lock()
        self._job: Message | None = None
        self._told: Message | None = None
        self._controller = ("", 0)

    def begin(self, run: str, job: Job) -> Sink:
        """Before the ranks start. Returns what takes their lines."""
        self._outputs.begin(run, job)
        script = job.offer.record.script
        source = " ".join(
            filter(None, [self._origin, script.path, f"@{(script.commit or script.signature)[:8]}"])
        )
        args, left = [], MOST_ARGUMENTS
        for word in job.offer.args:
            left -= len(word) + 1
            args.append(word if left >= 0 else "...")
            if left < 0:
                break
        self._job = {"run": run, "source": source[:500], "args": args, "folder": str(job.offer.cwd)[:500]}
        self._backlog.add(run, None, self._intake.notes())
        return functools.partial(self._backlog.add, run)

    def watch(self, ranks: Ranks | None) -> None:
        self._watched = (ranks, Progress()) if ranks else None

    def connect(self, controller: tuple[str, int]) -> None:
        self._controller, self._told = controller, None
        self._backlog.rewind()

    def tell(self, send: Send) -> None:
        """Call it before a report, so that a run's log is whole when the run ends."""
        if self._job and self._job is not self._told:
            self._told = self._job
            send("job", **self._job)
        for fields in self._backlog.unsent():
            send("output", **fields)

    def handle(self, message: Message, send: Send, job: Job | None) -> None:
        if message["type"] == "logged":
            self._backlog.acknowledge(message["line"])
        elif message["type"] == "watch" and self._watched and self._looking.acquire(blocking=False):
            spawn("watch", self._look, *self._watched, message["ticket"], send)
        elif message["type"] == "question":
            spawn("answer", self._answer, message["ticket"], self._reply(message["question"], job))

    def _look(self, ranks: Ranks, progress: Progress, ticket: str, send: Send) -> None:
        try:
            found = sample(ranks.pid, ranks.hook)
            progress.update(time.monotonic(), found)
            send("progress", ticket=ticket, look=progress.look(found))
        except Exception:  # the watch must never end the job
            log.exception("The ranks could not be watched:")
        finally:
            self._looking.release()

    def _reply(self, question: Message, job: Job | None) -> Iterator[bytes]:
        if question["for"] in ("listing", "contents"):
            yield from self._outputs.answer(question, job.delivered if job else {})
            return
        try:
            if question["for"] == "stacks":
                yield line({"ranks": self._stacks()})
            elif question["for"] == "digests":
                yield line({"digests": self._intake.digests()})
            else:
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    staging = pool.submit(self._stage, question["request"])
                    while not concurrent.futures.wait([staging], STILL_HERE).done:
                        yield b"\n"
                staging.result()
                yield line({})
        except (Refusal, OSError) as error:
            yield line({"refusal": as_refusal(error).to_json()})

    def _stacks(self) -> list[Message]:
        if not (watched := self._watched):
            return []
        found = sample(watched[0].pid, watched[0].hook)
        silent = [rank.pid for rank in found.ranks if rank.pid not in found.threads]
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            read = dict(zip(silent, pool.map(spy, silent), strict=True))
        rows = []
        for rank, look in zip(found.ranks, watched[1].look(found).ranks, strict=False):
            threads, note = read.get(rank.pid) or (found.threads[rank.pid], "")
            seen = {"state": look.state, "collectives": look.collectives}
            rows.append({"rank": rank.rank, "pid": rank.pid, **seen, "threads": threads, "note": note})
        return rows

    def _stage(self, request: str) -> None:
        with tempfile.TemporaryFile(dir=self._layout.state) as archive:
            with self._connection() as connection:
                connection.request("POST", "/run/archive", headers={TICKET: request})
                response = connection.getresponse()
                shutil.copyfileobj(response, archive)
                if response.status != 200 or response.length:
                    raise refuse("transfer-failed", "The source has not arrived whole.", "Run it again.")
            self._intake.stage(request, archive)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(http.client.HTTPConnection("controller")) as connection:
            token = current_token(self._layout)
            context = host_credentials(token).client_context() if token else anonymous_context()
            stream = socket.create_connection(self._controller, ANSWER_STALL)
            connection.sock = context.wrap_socket(stream, server_hostname=SERVER_NAME)
            yield connection

    def _answer(self, ticket: str, reply: Iterator[bytes]) -> None:
        """On a connection of its own, which takes any size and holds up no order."""
        try:
            with self._connection() as connection:
                connection.request("POST", "/answer", reply, {TICKET: ticket})
                connection.getresponse()
        except Exception as error:  # nor must a question end the job
            log.warning("An answer to the controller broke off: %r", error)
