"""The deep probe's worker for floDl, in the real CPU libtorch, on loopback."""

import json
import socket
import subprocess
import sys
from functools import partial

import pytest

from flodl_deploy.probe.deep import DeepProbe
from flodl_modules.module_utils.agent.route import Route
from flodl_modules.module_utils.base.isolate import isolated
from flodl_modules.module_utils.base.looks import side_by_side
from flodl_modules.module_utils.probe.deep import start
from flodl_modules.module_utils.probe.deep_devices import Device
from flodl_modules.module_utils.probe.report import blank_report
from tests.libtorch.archive import real_libtorch

from .support import REPOSITORY, checked, compile_library

pytestmark = pytest.mark.slow

# Two ranks, which meet at a socket that the unique id names. It takes only a sum of floats.
NCCL = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
typedef struct { char internal[128]; } Id;
typedef struct { int link, rank; } Group;
static int listener;
const char *ncclGetErrorString(int status) { return "invalid argument"; }
int ncclGetUniqueId(Id *id) {
    struct sockaddr_un *place = memset(id, 0, sizeof *id);
    place->sun_family = AF_UNIX;
    sprintf(place->sun_path + 1, "nccl%d", getpid());
    listener = socket(AF_UNIX, SOCK_STREAM, 0);
    return bind(listener, (void *)place, sizeof *place) || listen(listener, 1);
}
int ncclCommInitRank(Group **made, int size, Id id, int rank) {
    Group *group = *made = malloc(sizeof *group);
    group->rank = rank;
    group->link = rank ? socket(AF_UNIX, SOCK_STREAM, 0) : accept(listener, 0, 0);
    return size != 2 || (rank && connect(group->link, (void *)&id, sizeof(struct sockaddr_un)));
}
int ncclAllReduce(float *from, float *to, size_t count, int type, int how, Group *group, void *stream) {
    float *theirs = malloc(4 * count);
    if (type != 7 || how != 0 || stream) return 4;
    if (group->rank) send(group->link, from, 4 * count, 0);
    recv(group->link, theirs, 4 * count, MSG_WAITALL);
    if (!group->rank) send(group->link, from, 4 * count, 0);
    for (size_t at = 0; at < count; at++) to[at] = from[at] + theirs[at];
    free(theirs);
    return 0;
}
int ncclCommAbort(Group *group) { return close(group->link); }
"""
# In a process of its own, as this one may have another version of torch.
TRIALS = """
import json, os, socket, sys
from flodl_modules.module_utils.probe import deep_libtorch, deep_worker
deep_libtorch.GPU_LIBRARIES["cpu"] = None, sys.argv[1]
deep_worker.LONGEST_REDUCE = deep_worker.SECONDS = 0
listener = socket.create_server(("127.0.0.1", 0))
store, rank = listener.getsockname(), int(os.fork() == 0)
worker = deep_libtorch.Worker("cpu", 0, None if rank else listener.detach())
said = [worker.reduce("group", store, "nccl", rank, 1, 2, 120)["wrong"]]
if rank:
    os._exit(0)
multiply = deep_libtorch.Tensor.multiply
def faulty(result, left, right):
    multiply(result, left, right)
    if result._data is None:
        deep_libtorch.ctypes.c_float.from_address(result.pointer.value + 400).value += 1
deep_libtorch.Tensor.multiply = faulty
said.append(worker.measure()["wrong"])
try:
    multiply(worker._flag, *[deep_libtorch.Tensor(worker, "float32", 2, 3)] * 2)
except RuntimeError as error:
    said.append(str(error))
print(json.dumps(said))
"""


@pytest.fixture
def env():
    return {"LIBTORCH_PATH": str(real_libtorch()), "OMP_NUM_THREADS": "1"}


def test_three_hosts_measure_their_cpus_and_every_sum_is_exact(env):
    device, route = Device("cpu", sys.executable, env, in_libtorch=True), Route("127.0.0.1", "lo")
    begin = partial(start, [device], route, lambda: None, patience=200, lifetime=300)
    started = {host: isolated(begin) for host in "abc"}

    def tell(host, order):
        listener = started[host]["listener"]
        with socket.create_connection(("127.0.0.1", listener["control_port"]), 250) as line:
            line.sendall(f"{listener['control_key']}\n{json.dumps(order)}\n".encode())
            return json.loads(line.makefile().readline())

    def ask(orders):
        return dict(zip(orders, side_by_side([partial(tell, *one) for one in orders.items()]), strict=True))

    try:
        probe = DeepProbe(ask, {host: one["store"] for host, one in started.items()}, timeout=100)
        probe._measure(("a",))  # one round of each, since a busy machine would have all measured again
        for group in (("a", "b"), ("a", "b", "c")):
            probe._reduce([group])
    finally:
        ask({host: {"do": "stop"} for host in started})

    deep = checked({**blank_report("a"), "deep": probe.results["a"]})["deep"]
    assert not any(probe.findings.values())
    assert deep["devices"][0]["tflops"] > 0 and deep["devices"][0]["torch"].startswith("libtorch 2.10.0")
    assert [(len(one["hosts"]), one["backend"]) for one in deep["all_reduces"]] == [(2, "tcp"), (3, "tcp")]


def test_nccl_sums_exactly_a_wrong_element_is_found_and_libtorchs_error_is_told(env, tmp_path):
    command = [sys.executable, "-c", TRIALS, compile_library(tmp_path / "libnccl.so.2", NCCL)]
    with (tmp_path / "log").open("w+") as log:
        done = subprocess.run(
            command, env=env, cwd=REPOSITORY, stdout=subprocess.PIPE, stderr=log, timeout=250
        )
    assert done.returncode == 0, (tmp_path / "log").read_text()

    summed, multiplied, error = json.loads(done.stdout)
    assert (summed, multiplied) == ([], ["matrix product"]) and "shapes cannot be multiplied" in error
