"""The real scheduler on simulated stages, which check what every block holds and keep their own clock."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, blocks_for
from flodl_modules.module_utils.model.precision import F32
from flodl_runtime.control import clock
from flodl_runtime.protocol import MAX_MESSAGE, SAMPLED, Guesses, Step, decode, encode
from flodl_runtime.serving.scheduling.jobs import GenerationJob, draw
from flodl_runtime.serving.scheduling.scheduler import Scheduler

OVERFLOW = 999  # a token that makes its whole run not finite, as zero times infinity does in attention
Cell = collections.namedtuple("Cell", "token before digest finite")


def chatty(tokens, digest, number):
    """A model that mostly goes on from its last two tokens, so that some drafts are right and some wrong."""
    if digest % 7 == 0 or number > 0.9:
        return (digest // 7 + int(number * 100)) % 12
    return sum(tokens[-2:]) % 5


def job(prompt, max_tokens, stop=(), temperature=0, seed=0):
    return GenerationJob(list(prompt), max_tokens, stop, temperature, 1, 0, seed)


def plain_answer(job, model=chatty):
    """What one token at a time gives with no cache, or the code of the refusal."""
    if OVERFLOW in job.prompt:
        return "not-finite"
    tokens, answer = list(job.prompt), []
    digest = functools.reduce(lambda digest, token: hash((digest, token)), tokens, 0)
    while len(answer) < job.max_tokens and not set(answer[-1:]) & set(job.stop_tokens):
        answer.append(model(tokens, digest, draw(job.seed, len(tokens)) if job.temperature else 0))
        tokens.append(answer[-1])
        digest = hash((digest, answer[-1]))
    return answer


@dataclasses.dataclass
class SmallModel:
    """A draft model that guesses a token in `cost` seconds, and reads ten in that time."""

    accuracy: float
    cost: float

    def seconds(self, order):
        return self.cost * (order.count + len(order.tokens) / 10)


class Stages:
    """An epoch. A step takes `cost(rows)` seconds on all stages together, and `trip` more on the links."""

    def __init__(self, cluster, stages, blocks, chunk, cost=lambda rows: 1.0, trip=0.0, draft=None):
        """The first stage has the fewest blocks, and the last the shortest chunk and the `draft` model."""
        hello = SimpleNamespace(precision=F32)
        self.members = [
            SimpleNamespace(
                blocks=blocks + at, chunk=chunk + stages - 1 - at, addr="a", hello=hello, draft=draft
            )
            for at in range(stages)
        ]
        self.draft, self._read = draft, []
        self.fault, self.cost, self.trip = None, cost, trip
        self.flights, self.steps = collections.deque(), []
        self.cells = [[None] * CACHE_BLOCK for _ in range(blocks)]
        self._cluster, self._chunk = cluster, chunk
        self._tables, self._sampled, self._busy_until = collections.defaultdict(list), {}, 0

    def submit(self, step, done):
        step = Step.from_json(decode(encode("step", step=step.to_json(first=True, last=True)))["step"])
        self.steps.append(step)
        assert step.id == len(self.steps) and 0 < step.count == len(step.tokens) <= self._chunk
        assert len({run.slot for run in step.runs}) == len(step.runs)
        assert all(0 <= run.slot < self._cluster.config.max_requests for run in step.runs)
        seconds, start = self.cost(step.count), max(self._busy_until, self._cluster.now + self.trip / 2)
        guessing = self.draft.seconds(step.order) if step.order else 0
        last = seconds / len(self.members) + guessing
        self._busy_until = start + last
        self.flights.append((step, done, last, start + seconds + guessing + self.trip / 2))

    def finish_one(self):
        step, done, seconds, at = self.flights.popleft()
        self._cluster.now = max(self._cluster.now, at)
        for source, target in step.copies:
            self.cells[target] = list(self.cells[source])
        tokens, results, read, written = iter(step.tokens), [], collections.Counter(), set()
        for run in step.runs:
            table = self._tables[run.slot]
            assert run.first_block <= len(table)
            table[run.first_block : run.first_block + len(run.blocks)] = run.blocks
            assert run.count and run.position + run.count <= self._cluster.config.context
            used = table[: blocks_for(run.position + run.count)]
            read.update(used)
            written.update(used[run.position // CACHE_BLOCK :])
            results += self._run(run, table, [next(tokens) for _ in range(run.count)])
        assert all(read[block] == 1 for block in written)
        assert len(encode("done", tokens=results)) < MAX_MESSAGE
        done(results, seconds, self._guess(step, results) if step.order else None)

    def _guess(self, step, sampled):
        """The draft model must have been told all that the main one has."""
        order, (run,) = step.order, step.runs
        assert order.position <= len(self._read)
        assert len(order.tokens) - (run.count - 1) <= self._chunk
        self._read[order.position :] = order.tokens
        cells = [cell for block in self._tables[run.slot] for cell in self.cells[block]]
        assert self._read == [cell.token for cell in cells[: len(self._read)]]
        guesses = []
        if order.count:
            assert len(self._read) == run.position + run.count
            pairs = zip([*step.tokens[1:], -1], sampled, strict=True)
            right = next(at for at, (drafted, token) in enumerate(pairs) if drafted != token)
            self._read[run.position + 1 + right :] = [sampled[right] or 0]
            digest = functools.reduce(lambda digest, token: hash((digest, token)), self._read, 0)
            for how in order.sampling[right:][: order.count]:
                token = self._cluster.model(self._read + guesses, digest, how.draw)
                guesses.append(token if digest // 1000 % 100 < 100 * self.draft.accuracy else token + 1)
                digest = hash((digest, guesses[-1]))
        return Guesses(guesses, len(self._read), self.draft.seconds(order))

    def _run(self, run, table, fed):
        cells = [cell for block in table for cell in self.cells[block]][: run.position]
        assert [cell.before for cell in cells] == [0, *(cell.digest for cell in cells)][:-1]
        if SAMPLED in fed:
            assert len(self.members) == 1
            fed = [self._sampled[run.slot] if token == SAMPLED else token for token in fed]
        finite, tokens = OVERFLOW not in fed and all(cell.finite for cell in cells), [c.token for c in cells]
        digest, results = cells[-1].digest if cells else 0, []
        for position, token in enumerate(fed, run.position):
            cell = Cell(token, digest, digest := hash((digest, token)), finite)
            self.cells[table[position // CACHE_BLOCK]][position % CACHE_BLOCK] = cell
            tokens.append(token)
            if (row := position - (run.position + run.count - len(run.sampling))) >= 0:
                self._sampled[run.slot] = self._cluster.model(tokens, digest, run.sampling[row].draw)
                results.append(self._sampled[run.slot] if finite else None)
        return results


class Simulation:
    """Stands in for `Cluster`. `answers` has each job's tokens so far, or the code of its refusal."""

    def __init__(self, context, max_requests, speculation, model):
        self.config = SimpleNamespace(
            context=context, max_requests=max_requests, speculation=speculation, seed=None, stall_timeout=1e9
        )
        self.config.draft = speculation  # in use where `form` is given one
        self.model, self.now, self.live = model, 0.0, None
        self.recovering, self.progress_at, self.error = True, 0.0, None
        self.arch = None  # only a described one bears on scheduling
        self.scheduler = Scheduler(self)
        self.answers, self.tasks = [], []

    @property
    def serving(self):
        return self.live is not None

    def form(self, *shape, **times):
        self.live = Stages(self, *shape, **times)
        self.on_change()
        return self.live

    def lose(self):
        if self.live:
            self.live.fault, self.live = Finding("node-lost", "", ""), None
        self.on_change()

    def ask(self, job):
        async def collect(index):
            try:
                async with contextlib.aclosing(self.scheduler.generate(job)) as tokens:
                    async for token in tokens:
                        self.answers[index].append(token)
            except Refusal as refusal:
                self.answers[index] = refusal.findings[0].code

        self.tasks.append(asyncio.create_task(collect(len(self.answers))))
        self.answers.append([])
        return job

    async def step(self):
        """Let the clients run, and then finish one step. Returns whether there was one."""
        await asyncio.sleep(0)
        if not (self.live and self.live.flights):
            return False
        self.live.finish_one()
        return True

    async def finish(self):
        for _ in range(100_000):
            if not await self.step():
                break
        assert all(task.done() for task in self.tasks), "a request hangs"
        for task in self.tasks:
            assert task.cancelled() or task.result() is None
        assert (self.scheduler.running, self.scheduler.pool.available) == (0, self.scheduler.pool.size)


def simulate(scenario, context=1024, max_requests=64, speculation=True, model=chatty):
    """Run `await scenario(simulation)`."""
    simulation = Simulation(context, max_requests, speculation, model)
    with mock.patch.object(clock, "now", lambda: simulation.now):
        return asyncio.run(scenario(simulation))
