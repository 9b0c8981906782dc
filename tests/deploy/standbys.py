"""Three stages on the test hosts h1 to h3. h4 has the controller and a standby for each."""

import contextlib
import json
import sys

from tests.bed.host import Host
from tests.bed.process import wait_until

from .project import Project, node

HOSTS = ["h1", "h2", "h3"]
# Asks as `fdl-deploy generate` does, once for each line of its input, and prints each event as it comes.
ASKER = """
import json, sys, time
from flodl_deploy.cli.controller import controller_client
from flodl_deploy.cli.common import load
with controller_client(load(None, None), asks=True) as client:
    for ask in map(json.loads, sys.stdin):
        began = time.monotonic()
        for event in [client.order(ask)] if isinstance(ask, str) else client.generate(**ask):
            print(json.dumps({**event, "at": time.monotonic() - began}), flush=True)
"""


def pid(host, service):
    return json.loads(host.run(f"cat ~/.flodl/clusters/*/hosts/*/run/{service}.status").stdout)["child"]


def _signal(name):
    return lambda host: host.run(f"kill -{name} {pid(host, 'node-9100')}")


def _restart(host):
    """The agent would do it too, after a pause that grows with each death."""
    host.run("systemctl restart 'flodl-*'")


FAULTS = {  # how each is struck, and mended
    "kill": (_signal("KILL"), _restart),
    "freeze": (_signal("STOP"), _signal("CONT")),
    "power loss": (Host.kill, Host.boot),
    "partition": (Host.cut, Host.heal),
}


def serving(state):
    return [stage["addr"] for stage in state["stages"] if stage["role"] == "active"]


@contextlib.contextmanager
def deployed(bed, folder, cache, model, **pipeline):
    project = Project(folder, cache, bed)
    standbys = [
        node("h4", port=9101 + index, role="standby", standby_for=f"{host}:9100")
        for index, host in enumerate(HOSTS)
    ]
    project.write(
        model, [*map(node, HOSTS), *standbys], pipeline=pipeline, controller={"host": "h4", "ssh": "h4"}
    )
    with brought_up(project, "h4") as lab:
        yield lab


@contextlib.contextmanager
def brought_up(project, controller):
    assert project.json("up")["serving"]
    with project.start(sys.executable, "-c", ASKER) as asker:
        try:
            yield Lab(project, asker, controller)
        finally:
            asker.kill()


class Lab:
    def __init__(self, project, asker, controller):
        self.project, self.bed, self._asker = project, project.bed, asker
        self._controller = self.bed[controller]

    def _say(self, ask):
        print(json.dumps(ask), file=self._asker.stdin, flush=True)

    def _hear(self):
        line = self._asker.stdout.readline()
        assert line, self._asker.stderr.read()
        return json.loads(line)

    def ask(self, prompt, max_tokens, fault=lambda: None):
        """Each token's event, with the seconds `at` which it came. The fault is struck after the first."""
        self._say({"prompt": prompt, "max_tokens": max_tokens})
        events = [self._hear()]
        fault()
        while not (event := self._hear()).get("done"):
            events.append(event)
        self.prompt_tokens = event["prompt_tokens"]
        return events

    def state(self):
        return json.loads(self._controller.run("curl -s http://127.0.0.1:1337/state.json").stdout)

    def settle(self, wanted=lambda state: True):
        def ready():
            now = self.state()
            return now["serving"] and wanted(now) and {one["state"] for one in now["stages"]} == {"joined"}

        wait_until(ready, "every node to join")
        return self.state()

    def reset(self):
        """As planned, with every standby ready."""
        self.settle()
        self._say("/failback")
        self._hear()
        return self.settle(lambda state: state["as_planned"])
