"""A controller and its stages as real processes on loopback."""

import contextlib
import json
import os
import secrets
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import jsonschema

from flodl_modules.module_utils.base.client import Client
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import client_key, default_api_key
from flodl_runtime.links.certificates import command_credentials, https_identity

ROOT = Path(__file__).parents[2]
TOKEN = "the-token-of-a-test-cluster"
API_KEY = default_api_key(client_key(TOKEN))
BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # or each process may have to compile torch anew
STATE_SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "schemas/state.schema.json").read_text()))


def _own_ports():
    """Below the ephemeral range, where no connection takes them while a process restarts.

    Each of pytest's workers has its own, and gives each out once.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20000 + worker, 32000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    return secrets.SystemRandom().sample(ports, len(ports))


_UNUSED_PORTS = _own_ports()


def free_ports(count):
    ports = []
    while len(ports) < count:
        port = _UNUSED_PORTS.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
    return ports


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.03)
    return result


def code_of(caught):
    return caught.value.findings[0].code


class Process:
    def __init__(self, role, folder, config, env, port=None):
        folder.mkdir(parents=True)
        self.folder = folder
        files = {"fault_file": str(folder / "fault.json"), "progress_file": str(folder / "progress.json")}
        (folder / "config.json").write_text(json.dumps({**config, **files}))
        with (folder / "log").open("w") as log:
            command = [sys.executable, "-m", f"flodl_runtime.{role}", "config.json"]
            self.popen = subprocess.Popen(
                command,
                cwd=folder,
                stderr=log,
                env={**os.environ, **BYTECODE, **env, **(port.environment if port else {})},
                pass_fds=port.numbers if port else (),
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def proc(self, name):
        return Path(f"/proc/{self.popen.pid}/{name}").read_text()

    def peak_bytes(self):
        return int(self.proc("status").partition("VmHWM:")[2].split()[0]) * 1024

    def listening(self):
        """The addresses of its listening sockets, in the kernel's hexadecimal."""
        own = set()
        for path in Path(f"/proc/{self.popen.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                own.add(os.readlink(path))
        tables = [name for name in ("net/tcp", "net/tcp6") if Path("/proc", name).exists()]
        rows = [line.split() for name in tables for line in self.proc(name).splitlines()[1:]]
        return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}

    def fault(self):
        """Wait for the process to end with a fault, and return its first finding."""
        code = self.popen.wait(90)
        refusal = Refusal.from_json(json.loads((self.folder / "fault.json").read_text()))
        assert code == refusal.exit_code
        assert refusal.findings[0].cause in self.log
        assert "Traceback" not in self.log
        return refusal.findings[0]

    @contextlib.contextmanager
    def frozen(self):
        self.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.popen.send_signal(signal.SIGCONT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Rig:
    """`cuts` are the layer boundaries: [0, 2, 6] is two stages. `common` goes into every config.

    `standbys` lists the stage that each further node copies.
    """

    def __init__(self, folder, model, cuts, *, env=None, standbys=(), token=TOKEN, **common):
        self.folder, self.model, self.env = Path(folder), Path(model), env or {}
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port, *self.ports = free_ports(len(cuts) + len(standbys))
        self.addrs = [f"127.0.0.1:{port}" for port in self.ports]
        self.layers = [list(cuts[index : index + 2]) for index in range(len(cuts) - 1)]
        self.covers = [None] * len(self.layers) + [self.addrs[index] for index in standbys]
        self.layers += [self.layers[index] for index in standbys]
        self.processes, self.stages, self.controller = [], {}, None
        self.kept_port = None  # what an agent would pass to each controller
        (self.folder / "token").write_text(token + "\n")
        self.common = {
            "format": 1,
            "cluster": "lab",
            "release": "r1",
            "token_file": str(self.folder / "token"),
            "context": 1024,
            "max_requests": 2,
            "seed": None,
            "stall_timeout": 60,
            "heartbeat_timeout": 60,  # a test of silence sets its own
            **common,
        }
        self.client = Client.direct("127.0.0.1", self.port, command_credentials(token))

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.kill()
            if kind:
                print(process.folder.name, process.log, sep="\n")

    def _start(self, role, config):
        folder = self.folder / f"{len(self.processes)}-{role}"
        port = self.kept_port if role == "serving" else None
        self.processes.append(Process(role, folder, {**self.common, **config}, self.env, port))
        return self.processes[-1]

    def start_controller(self, **changes):
        stages = [
            {"addr": addr, "host": f"h{index}", "layers": layers, "precision": "f32", "device": "cpu"}
            | {"covers": self.covers[index]}
            for index, (addr, layers) in enumerate(zip(self.addrs, self.layers, strict=True))
        ]
        config = {
            "bind": "127.0.0.1",
            "port": self.port,
            "names": ["127.0.0.1"],
            "state_dir": str(self.folder / "state"),
            "model": {"name": "test", "commit": None, "signature": "s1", "dir": str(self.model)},
            "stages": stages,
        }
        self.controller = self._start("serving", {**config, **changes})
        return self.controller

    def start_stage(self, index, **changes):
        model = json.loads((self.model / "config.json").read_text())
        config = {
            "addr": self.addrs[index],
            "host": f"h{index}",
            "address": "127.0.0.1",
            "port": self.ports[index],
            "peers": [],
            "controller": {"address": "127.0.0.1", "port": self.port},
            "model": {"name": "test", "signature": "s1", "config": model},
            "weights": sorted(map(str, self.model.glob("*.safetensors"))),
            "layers": self.layers[index],
            "precision": "f32",
            "device": "cpu",
            "threads": 1,
        }
        self.stages[index] = self._start("stage", {**config, **changes})
        return self.stages[index]

    def start(self, **stage_changes):
        self.start_controller()
        for index in range(len(self.addrs)):
            self.start_stage(index, **stage_changes)
        self.serving()
        return self

    def state(self, wanted=lambda state: True):
        """The first state that is as wanted. Every state seen on the way must fit the schema."""

        def look():
            try:
                state = self.client.state()
            except Refusal:
                assert self.controller.popen.poll() is None, self.controller.log
                return None
            STATE_SCHEMA.validate(state)
            return state if wanted(state) else None

        return until(look)

    def serving(self, after_epoch=0):
        def ready(state):
            for stage in self.stages.values():
                assert stage.popen.poll() is None, stage.log
            return state["serving"] and state["epoch"] > after_epoch

        return self.state(ready)

    def settled(self, **fields):
        """Serving, with these fields, and with every node that was started ready to take a place."""
        started, wanted = {self.addrs[index] for index in self.stages}, {"serving": True, **fields}.items()
        return self.state(
            lambda state: wanted <= state.items() and started == {one["addr"] for one in state["members"]}
        )

    def https_context(self):
        return ssl.create_default_context(cadata=https_identity(TOKEN, ["127.0.0.1"]).certificate)

    def ask(self, prompt="Hello", **options):
        return list(self.client.generate(prompt=prompt, **{"max_tokens": 12, **options}))[-1]


class Proxy:
    """Leads its own `port` on loopback to another. A subclass's `carry` moves each connection's bytes."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self.carry(near, far)


class Recorder(Proxy):
    """A loopback proxy that keeps every byte that passes, either way."""

    def __init__(self, port):
        self.sent, self.received = [], []  # for each connection
        super().__init__(port)

    def carry(self, near, far):
        for source, sink, records in ((near, far, self.sent), (far, near, self.received)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            records.append(bytearray())
            threading.Thread(target=relay, args=(source, sink, records[-1]), daemon=True).start()


def relay(source, sink, record):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            record += data
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    source.close()
