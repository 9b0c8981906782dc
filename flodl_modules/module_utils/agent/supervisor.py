"""The agent: runs one service of the active release, records how it ends, backs off and runs it again."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..base.commands import backoff, ending
from ..base.files import locked, modified_at, read_json, remove, size_of, write_json
from ..base.findings import MEMORY_FAULTS, OUT_OF_MEMORY, refuse
from ..base.layout import APP, FORMAT, HANDED_OVER, SETTLED, Layout, has_shape, is_refusal, read_stored
from .gpu_watch import INTERVAL, GpuWatch, has_gpus

if TYPE_CHECKING:
    from ..base.port import Port

BACKOFF = (1, 2, 5, 10, 20, 30)
MEMORY_PAUSE = 900  # after memory has run out twice in a row: only a deploy or another program can help
STOP_GRACE = 10.0
LOG_BYTES = 2_000_000
LINE_BYTES = 16_000  # a longer line is logged in pieces


class Log:
    """A file of `limit` bytes and the one before it, which need no right to read the journal, and standard
    error for the journal. A line that cannot be written is dropped: a full disk must not end a service."""

    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = path, limit
        self._turn = threading.Lock()
        path.parent.mkdir(exist_ok=True)

    def info(self, template: str, *values: object) -> None:
        line = (template % values + "\n").encode(errors="replace")
        with self._turn:
            with contextlib.suppress(OSError):
                os.write(2, line)
            with contextlib.suppress(OSError):
                if 0 < size_of(self._path) >= self._limit - len(line):
                    self._path.replace(f"{self._path}.1")
                with self._path.open("ab") as stream:
                    stream.write(line)


def supervise(layout: Layout, service: str) -> None:
    with locked(layout.service_file(service, "lock"), wait=5):
        for kind in ("status", "health"):  # the last agent's, which would now pass for ours
            remove(layout.service_file(service, kind))
        _Supervisor(layout, service).run()


class _Supervisor:
    def __init__(self, layout: Layout, service: str) -> None:
        self.layout, self.service = layout, service
        self.release = layout.current.resolve()
        self.log = Log(layout.log(service), LOG_BYTES)
        self.spec = self._read_spec()
        self.stopping = False
        self.restart_request = layout.service_file(service, "restart")  # a deploy writes it
        self.status_file, self.published_at = layout.service_file(service, "status"), 0.0
        self.port: Port | None = None
        self.env = {**os.environ, **self.spec["env"]}
        self.watch: GpuWatch | None = None
        if has_gpus(self.spec["settings"], self.env):
            self.watch = GpuWatch(self._command(f"{__package__}.health"), self.env, self._note)
            if "recipe" in self.spec["settings"]:  # a training host looks for itself as it starts
                self.watch.look_in(INTERVAL)
        self.status: dict[str, Any] = {
            "format": FORMAT,
            "pid": os.getpid(),
            "release": self.release.name,
            "key": self.spec.get("key"),
            "port": self.spec["settings"].get("port"),
            "listens": False,
            "child": None,
            "failures": 0,
            "fault": None,
            "stop_timeout": self.spec["settings"].get("stop_timeout", 0),  # for a training script to save
        }

    def _read_spec(self) -> dict[str, Any]:
        file, spec = self.release / "release.json", {"module": str, "env": {str: str}, "settings": dict}
        manifest = read_json(file)
        if not has_shape(manifest, {"services": {self.service: spec}}):
            cause = f"{file} is damaged, or does not define {self.service}."
            refusal = refuse(
                "record-damaged", cause, "Run `fdl-deploy up`, which restores it.", permanent=True
            )
            self._note(str(refusal))
            raise SystemExit(refusal.exit_code)
        return dict(manifest["services"][self.service])

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        remove(self.restart_request)
        streak = memory_faults = 0
        while not self.stopping:
            started, kills = time.monotonic(), _oom_kills()
            status = self._attempt()
            if self.stopping:
                break
            if self.restart_request.exists() or self.layout.current.resolve() != self.release:
                self._hand_over()
            streak = 0 if time.monotonic() - started > SETTLED else streak
            pause = backoff(BACKOFF, streak)
            fault = self._fault(status, kills)
            if _lacks_memory(fault):
                memory_faults += 1
                self.env[MEMORY_FAULTS] = str(memory_faults)
                if streak and _lacks_memory(self.status["fault"]):
                    pause = MEMORY_PAUSE
            streak += 1
            self._note(f"{self.service} {ending(status)}; starting it again in {pause:.0f} s")
            self._publish(child=None, failures=self.status["failures"] + 1, fault=fault)
            resume = time.monotonic() + pause
            if self.watch:
                self.watch.look_in(0)  # a card may be why it ended
            while not self.stopping and time.monotonic() < resume:
                if self.restart_request.exists():
                    self._hand_over()
                self._close_port_if_hopeless()
                self._watch_gpus()
                self._restore_status()
                time.sleep(0.1)
        if self.watch:
            self.watch.close()
        self._note("stopped")

    def _hand_over(self) -> None:
        """Become the active release's agent. A deploy leaves this to us to spare a job or a request."""
        self._note("handing over to the active release")
        if self.watch:
            self.watch.close()
        command = self.layout.agent_command(self.service)
        others = [status for name, status in self.layout.running().items() if name != self.service]
        if self.port:
            os.environ.update(self.port.environment)
            for number in self.port.numbers:
                os.set_inheritable(number, True)
        is_last = all(status.get("release") != self.release.name for status in others)
        if is_last and self.status["port"] is None and not self.restart_request.exists():
            from ..base.owned import clear  # which an idle agent should not pay for

            clear(self.release, self.layout.saved)  # the deploy left it only for our training job
        if self.restart_request.exists():  # first, as a full disk may refuse the next
            remove(self.status_file)
        self.status = {"format": FORMAT, "pid": os.getpid(), "child": None}
        self._publish(**{HANDED_OVER: time.time()})
        os.execv(command[0], command)

    def _open_port(self) -> None:
        from ..base.port import HoldMarker, Port  # which only a controller's agent should pay for

        self.port, self.hold_marker = self.port or Port.inherited(), HoldMarker(self.layout.state)
        if self.port is None:
            self.port = Port.new()
            self.hold_marker.remove()  # nothing waits here from before
        self.port.try_open(self.spec["settings"]["bind"], self.spec["settings"]["port"])

    def _close_port_if_hopeless(self) -> None:
        """Outside a deploy, a client is better refused than left to wait for a controller that has died."""
        if self.port and not self.hold_marker.is_valid:
            self.port.close()
            self.port = None
            self._publish(listens=False)

    def _stop(self, *_: object) -> None:
        self.stopping = True

    def _watch_gpus(self) -> None:
        if self.watch:
            self.watch.poll()

    def _command(self, module: str) -> list[str]:
        """Runs a module of this release on the service's settings."""
        python, app, settings = (
            str(self.release / name) for name in ("env/bin/python", APP, f"{self.service}.json")
        )
        return [python, "-I", "-u", app, "run", module, settings]

    def _attempt(self) -> int:
        remove(self.layout.service_file(self.service, "fault"))
        self._note(f"starting {self.service} from release {self.release.name}")
        if "bind" in self.spec["settings"]:
            self._open_port()
        with subprocess.Popen(
            self._command(self.spec["module"]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**self.env, **(self.port.environment if self.port else {})},
            pass_fds=self.port.numbers if self.port else (),
        ) as child:
            self._publish(child=child.pid, listens=bool(self.port and self.port.listener))
            copier = threading.Thread(target=self._copy, args=(child.stdout,), daemon=True)
            copier.start()
            while copier.is_alive() and not (self.stopping or self.restart_request.exists()):
                self._watch_gpus()
                self._restore_status()
                copier.join(0.2)
            if copier.is_alive():
                child.terminate()
            try:
                child.wait(STOP_GRACE + self.status["stop_timeout"])
            except subprocess.TimeoutExpired:
                child.kill()
            copier.join(1)
        return child.returncode

    def _copy(self, output: IO[bytes]) -> None:
        for line in iter(lambda: output.readline(LINE_BYTES), b""):
            self.log.info("%s", line.decode(errors="replace").rstrip())

    def _fault(self, status: int, oom_kills_before: int) -> Any:
        code, cause, fix = "service-died", f"{self.service} {ending(status)}.", "See its log."
        if status == -signal.SIGKILL and _oom_kills() > oom_kills_before:
            code, cause = OUT_OF_MEMORY, f"The kernel ran out of memory, and killed {self.service}."
            fix = "Free memory on its host, or lower a node's max_ram_gb. Then run `fdl-deploy up`."
        elif status == -signal.SIGKILL:
            fix = "The host may have run out of memory (see its system log): free some, or lower max_ram_gb."
        died = refuse(code, cause, fix)
        file = self.layout.service_file(self.service, "fault")
        return read_stored(file, is_refusal, any_format=True) or died.to_json()

    def _note(self, text: str) -> None:
        self.log.info("%s agent: %s", time.strftime("%Y-%m-%d %H:%M:%S"), text)

    def _publish(self, **changes: Any) -> None:
        self.status.update(changes)
        with contextlib.suppress(OSError):  # a full disk must not stop a running service
            write_json(self.status_file, self.status)
            self.published_at = modified_at(self.status_file)

    def _restore_status(self) -> None:
        """If it was edited. A deploy reads there whether a job runs, and which process to stop."""
        with contextlib.suppress(OSError):
            if modified_at(self.status_file) not in (0, self.published_at):
                self._publish()


def _oom_kills(root: Path = Path("/")) -> int:
    """The processes that Linux has killed for memory: in our cgroup if that keeps count, or else anywhere."""

    def lines(name: str, start: str) -> list[str]:
        try:
            text = (root / name).read_text(errors="replace")
        except OSError:
            return []
        return [line[len(start) :] for line in text.splitlines() if line.startswith(start)]

    files = [f"sys/fs/cgroup{group}/memory.events" for group in lines("proc/self/cgroup", "0::")]
    return next((int(count) for name in (*files, "proc/vmstat") for count in lines(name, "oom_kill ")), 0)


def _lacks_memory(fault: Any) -> bool:
    return bool(fault) and fault["findings"][0]["code"] == OUT_OF_MEMORY
