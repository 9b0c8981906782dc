"""Small clusters of each workload, on test hosts."""

import json

import yaml

from tests.deploy.project import Project
from tests.libtorch.archive import small_archive

TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"
SECRET = "not-for-any-diff"
_ORIGIN = """set -e
mkdir data train; echo sample > data/a; cd train
printf '#include <unistd.h>\\nint main(void) { pause(); }\\n' > train.c; echo 'print(1)' > train.py
git init -q; git add .; git -c user.name=op -c user.email=op@example.org commit -qm one; git tag v1
"""
# Test hosts reach no repository, so this stands in for apt, and hands back what was taken away.
_APT = """#!/bin/sh
case "$*" in *install*) mv /opt/shelf/* /usr/bin/;; esac
"""


def strip(host, *programs):
    host.run(f"mkdir /opt/shelf; cd /usr/bin; mv {' '.join(programs)} /opt/shelf")
    host.write("/usr/local/sbin/apt-get", _APT, 0o755)


def training(bed, folder, hosts, cache=None, **deploy):
    """floDl's workload, with a program that runs until it is ended. h1 has the repository and the data."""
    bed["h1"].run(_ORIGIN, user="op")
    small_archive(folder / "mirror")
    project = Project(folder / "project", cache, bed)
    project.content = {
        "cluster": {
            "controller": {
                "host": "h1",
                "path": "/srv",
                "join": {"token": TOKEN, "discovery": True, "min_rank_start": 1},
            },
            "workers": [],
        },
        "join": {
            "libtorch": "cpu",
            "source": {
                "from": "git+ssh://op@h1/home/op/train#v1",
                "build": "cc -o train train.c",
                "bin": "train",
            },
            "args": ["--api-key", SECRET],
            "data_source": "sshfs://op@h1/home/op/data",
            "sig_probe": False,
        },
        "deploy": {
            "ssh_config": str(bed.ssh_config),
            "libtorch_mirror": str(folder / "mirror"),
            "env": {
                "FLODL_TESTING_GPU_JSON": json.dumps([{"vendor": "amd", "arch": "gfx1100"}]),
                "ANY": SECRET,
            },
            "hosts": hosts,
            **deploy,
        },
    }
    project.file.write_text(yaml.safe_dump(project.content))
    return project
