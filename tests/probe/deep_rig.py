"""The deep probe's real workers on test hosts, in this Python's torch, and ways to slow a host or a link."""

import contextlib
import json
import sys
import threading
import time
from functools import partial

from flodl_deploy.probe.deep import DeepProbe
from flodl_modules.module_utils.base.looks import side_by_side

from .support import REPOSITORY

BINDS = {path: path for path in (REPOSITORY, sys.prefix, sys.base_prefix) if not str(path).startswith("/usr")}
PATIENCE = 200
JOB_FLAG = "/run/job"
START = f"""\
import json, os, sys
sys.path.insert(0, {str(REPOSITORY)!r})
from flodl_modules.module_utils.agent.route import Route
from flodl_modules.module_utils.base.isolate import isolated
from flodl_modules.module_utils.probe.deep import start
from flodl_modules.module_utils.probe.deep_devices import Device
devices = [Device("cpu", {sys.executable!r}, {{"OMP_NUM_THREADS": "1"}})]
job = lambda: "a test's job" if os.path.exists({JOB_FLAG!r}) else None
work = lambda: start(devices, Route(sys.argv[1], "eth0"), job, patience={PATIENCE}, lifetime=600)
print(json.dumps(isolated(work)))
"""
TELL = "exec 3<>/dev/tcp/127.0.0.1/{control_port}; cat >&3; cat <&3"


class Workers:
    def __init__(self, bed):
        self.bed = bed
        started = (host.run(f"python3 -B - {host.address}", input=START).stdout for host in bed.hosts)
        self.started = {host.name: json.loads(text) for host, text in zip(bed.hosts, started, strict=True)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ask({name: {"do": "stop"} for name in self.started})

    def tell(self, name, order, key=None):
        listener = self.started[name]["listener"]
        text = f"{key or listener['control_key']}\n{json.dumps(order)}\n"
        return self.bed[name].run(TELL.format(**listener), input=text, check=False).stdout

    def ask(self, orders):
        replies = side_by_side([partial(self.tell, name, order) for name, order in orders.items()])
        return dict(zip(orders, map(json.loads, replies), strict=True))

    def probe(self):
        stores = {name: one["store"] for name, one in self.started.items()}
        return DeepProbe(self.ask, stores, timeout=PATIENCE / 2)


def named(probe, code):
    return sorted(host for host, found in probe.findings.items() if any(one.code == code for one in found))


@contextlib.contextmanager
def throttled(host):
    """All of the host runs for a tenth of the time, as under a CPU quota."""
    switch, ended = host.power.cgroup / "cgroup.freeze", threading.Event()

    def cycle():
        while not ended.wait(0.02):
            switch.write_text("1")
            time.sleep(0.18)
            switch.write_text("0")

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextlib.contextmanager
def slowed(host, peer):
    """What the host sends to this one peer passes at 40 Mbit/s."""
    host.run(
        "set -e; tc qdisc add dev eth0 root handle 1: htb\n"
        "tc class add dev eth0 parent 1: classid 1:1 htb rate 40mbit\n"
        f"tc filter add dev eth0 parent 1: protocol ip u32 match ip dst {peer.address} flowid 1:1"
    )
    try:
        yield
    finally:
        host.run("tc qdisc del dev eth0 root")
