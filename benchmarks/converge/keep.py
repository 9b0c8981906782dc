"""Deployed hosts that stay, for profiling."""

import os
import shlex
import signal
import sys

from . import tools
from .lab import Lab
from .measure import run


def keep(lab: Lab) -> None:
    """Deploy, write a script that runs any command on the control side, and wait for a signal."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    file = lab.cluster_file("lab", lab.hosts)
    run(lab, tools.playbook(file, lab.hosts), new=lab.hosts)
    script = lab.folder / "control.sh"
    settings = [f"{name}={value}" for name, value in tools.environment(lab).items()]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(lab.bed.command(["env", "-i", *settings]))} "$@"\n')
    script.chmod(0o755)
    print(f"{script} [NAME=VALUE ...] COMMAND runs a command on the control side, such as:")
    for tool in (tools.playbook(file, lab.hosts), tools.up(file, lab.hosts), tools.ping(lab, lab.hosts)):
        print(" ", shlex.join(map(str, [script, *tool.argv])))
    print(" ", script, "ssh -F", lab.bed.ssh_config, "h1")
    print(f"The hosts stay until Ctrl-C, or `kill {os.getpid()}`.", flush=True)
    signal.pause()
