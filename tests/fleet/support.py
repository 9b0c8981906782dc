"""A floDl cluster whose job runs for as long as /srv/job exists. h1 is not in it, and has the data."""

import json

import yaml

from tests.bed.process import wait_until
from tests.deploy.project import Project
from tests.libtorch.archive import library, small_archive

TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"
NCCL = "int ncclGetVersion(int *version) { *version = 22703; return 0; }"
PROGRAM = """#!/bin/sh
echo "$LD_LIBRARY_PATH" > "/tmp/library-$1"
while [ -e /srv/job ]; do sleep .2; done
exec python3 -ISc 'import json, os, socket
spec = json.loads(bytes.fromhex(os.environ["FLODL_INTERNAL_AGENT_JSON"]))
socket.create_connection((spec["controller_host"], spec["controller_port"]))'
"""


def prepare(bed):
    bed["h1"].run("mkdir data; echo sample > data/a", user="op")
    for host in bed.hosts:
        host.write("/srv/train", PROGRAM, 0o755)


def control_node(bed, folder):
    project = Project(folder, None, bed)
    project.move_home(folder)
    for variant in ("cpu", "cu128"):
        small_archive(folder / "mirror", variant, files={"libtorch/lib/libnccl.so.2": library(NCCL)})
    return project


def write(project, hosts, *, libtorch="cpu", name="default", **deploy):
    gpu = {"vendor": "nvidia", "arch": "sm_86"}
    content = {
        "join": {
            "controller": "h1",
            "token": TOKEN,
            "libtorch": libtorch,
            "bin": "/srv/train",
            "args": [name],
            "data_source": "sshfs://op@h1/home/op/data",
            "data_path": "~/data",
            "sig_probe": False,
        },
        "deploy": {
            "name": name,
            "ssh_config": str(project.bed.ssh_config),
            "libtorch_mirror": str(project.folder / "mirror"),
            "env": {"FLODL_TESTING_GPU_JSON": json.dumps([gpu])},
            "hosts": hosts,
            **deploy,
        },
    }
    project.file.write_text(yaml.safe_dump(content))


def job(host):
    """Its pids, a line each. The shell's child is left out, which looks the same until it is `sleep`."""
    rows = [line.split(None, 2) for line in host.run("ps -eo pid=,ppid=,args=").stdout.splitlines()]
    parents = {pid: parent for pid, parent, command in rows if command.startswith("/bin/sh /srv/train")}
    return "".join(f"{pid}\n" for pid, parent in parents.items() if parent not in parents)


def start_job(host):
    runs = "{/root,/home/op}/.flodl/clusters/*/hosts/*/run"
    host.run(f"touch /srv/job; for run in {runs}; do touch $run/join.wake; done", check=False)
    # One that began before the file was there ends at once, so it must be seen twice.
    return wait_until(lambda: (seen := job(host)) == job(host) and seen, "the job")


def traces(host):
    """All of ours that runs, would run after a reboot, or lets the host in."""
    script = """pgrep -a 'app[.]pyz|sshfs' -f | grep -v pgrep; findmnt -nt fuse.sshfs
        find /etc/systemd /root /home /srv -name 'flodl-*.service' -o -name token -o -path '*/ssh/data'"""
    return host.run(script, check=False).stdout.splitlines()


def authorized(bed):
    """The hosts that have a key at the far end."""
    lines = bed["h1"].run("grep -o 'flodl-deploy:.*' .ssh/authorized_keys", user="op", check=False).stdout
    return sorted(line.split(":")[2] for line in lines.split())


def rows(verdict):
    return {row["host"]: (row["state"], row["changed"]) for row in verdict["hosts"]}
