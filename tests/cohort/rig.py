"""A torch cluster's controller and hosts as real processes on loopback, from a real file and releases."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import yaml

from flodl_deploy.config import load_cluster, with_flags
from flodl_deploy.workloads.torch import manifest_for, script_key
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.client import Client
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.install.release import activate, ensure_release, release_name
from flodl_modules.module_utils.script.prepare import given_script
from flodl_modules.module_utils.script.record import Record, ScriptStore
from flodl_runtime.links.certificates import command_credentials
from tests.runtime.rig import BYTECODE, STATE_SCHEMA, free_ports, until

TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"


class Service:
    def __init__(self, layout, name, spec):
        self.layout, self.name, self.spec = layout, name, spec
        self.start()

    def start(self):
        command = [sys.executable, "-m", self.spec["module"], self.layout.current / f"{self.name}.json"]
        env = {**os.environ, **BYTECODE, "OMP_NUM_THREADS": "1", **self.spec["env"]}
        with (self.layout.root / "log").open("a") as log:
            self.popen = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    @property
    def log(self):
        return (self.layout.root / "log").read_text()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def freeze(self):
        self.popen.send_signal(signal.SIGSTOP)


class Rig:
    """`script` is a file, or the text of one. `window` is cluster.controller.join."""

    def __init__(self, folder, script, hosts=("a", "b"), *, window=None, join=None, **deploy):
        self.folder, self.services = Path(folder), []
        (self.port,) = free_ports(1)
        self.checkpoints = self.folder / "checkpoints"
        self.checkpoints.mkdir(parents=True)
        self.script = script if isinstance(script, Path) else self.folder / "train.py"
        if not isinstance(script, Path):
            self.script.write_text(script)
        controller = {"host": "127.0.0.1", "port": self.port, "path": "/srv", "join": window or {}}
        content = {
            "cluster": {"controller": controller, "workers": []},
            "join": {"bin": str(self.script), **(join or {})},
            "deploy": {
                "workload": "torch",
                "name": "lab",
                "checkpoint_path": str(self.checkpoints),
                **({} if "open_admission" in controller["join"] else {"token_file": "token"}),
                "hosts": {name: {} for name in hosts},
                **deploy,
            },
        }
        self.file = self.folder / "fdl.cluster.yml"
        self.file.write_text(yaml.safe_dump(content))
        (self.folder / "token").write_text(TOKEN)
        (self.folder / "token").chmod(0o600)
        self.cluster = load_cluster(self.file)
        self.client = Client.direct("127.0.0.1", self.port, command_credentials(TOKEN))
        self.controller = self._start(self.cluster, self.cluster.host("localhost"), TOKEN)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for service in self.services:
            service.kill()
            if kind:
                print(service.layout.root.name, service.log, sep="\n")

    def host(self, name, *, token=TOKEN, env=None, builds=("cpu",), checkpoint_path=None, **join):
        """A machine of its own, whatever its name."""
        host = replace(self.cluster.host_defaults, name=name, address=name, env=env or {})
        cluster = replace(self.cluster, checkpoint_path=str(checkpoint_path or self.checkpoints))
        return self._start(cluster, with_flags(cluster, host, join), token, builds)

    def redeploy(self, service, *, env, **join):
        """As a deploy does to a host whose job runs: the agent is left to notice."""
        host = with_flags(self.cluster, replace(service.host, env=env), join)
        service.spec = self._install(service.layout, self.cluster, host, TOKEN, ("cpu",))[1]

    def _start(self, cluster, host, token, builds=()):
        layout = Layout(self.folder / "clusters/lab/hosts" / f"{len(self.services)}-{host.name}")
        self.services.append(Service(layout, *self._install(layout, cluster, host, token, builds)))
        self.services[-1].host = host
        return self.services[-1]

    def _install(self, layout, cluster, host, token, builds):
        layout.incoming.mkdir(parents=True, exist_ok=True)
        (layout.incoming / "token").write_text(token or "")
        manifest = manifest_for(cluster, host, None)
        ensure_release(
            layout, service_account(None), manifest, {"token": "token"} if token else {}, check=False
        )
        if host.join:
            if not layout.envs.exists():
                layout.envs.mkdir()
                (layout.envs / "ours").symlink_to(sys.prefix)
            record = Record(given_script(Path(host.join.bin)), dict.fromkeys(builds, "ours"))
            ScriptStore(layout).write(script_key(cluster, host), record)
        activate(layout, release_name(manifest))
        (service,) = manifest["services"].items()
        return service

    def state(self, wanted=lambda state: True, **fields):
        """The first state that is as wanted. Every state seen on the way must fit the schema."""

        def look():
            try:
                state = self.client.state()
            except Refusal:
                assert self.controller.popen.poll() is None, self.controller.log
                return None
            STATE_SCHEMA.validate(state)
            return state if wanted(state) and fields.items() <= state.items() else None

        return until(look, 180)

    def refusal(self, name):
        state = self.state(lambda state: any(one["addr"] == name for one in state["refusals"]))
        return next(one for one in state["refusals"] if one["addr"] == name)

    def written(self, pattern):
        """What the script's ranks wrote in the checkpoint folder, as JSON."""
        return [json.loads(file.read_text()) for file in sorted(self.checkpoints.glob(pattern))]

    def cli(self, *arguments):
        command = [sys.executable, "-m", "flodl_deploy", *arguments, "-f", self.file]
        env = {**os.environ, **BYTECODE, "FLODL_HOME": str(self.folder / "control")}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
