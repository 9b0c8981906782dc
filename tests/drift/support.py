"""The round that every kind of drift must pass: reported, repaired as foreseen, then clean."""

import itertools
import json
import re
import signal
from pathlib import Path

# Not the logs, nor what a running service writes about itself.
_FILES = r"""find /root /home /srv /flodl /etc/systemd /var/lib/flodl-network /var/lib/systemd/linger -xdev \
    \( -fstype fuse.sshfs -o -name logs -o -name run -o -name __pycache__ \) -prune \
    -o ! -type d -printf '%p %s %T@ %m %l\n' -o -printf '%p/\n' 2>/dev/null | sort"""


def snapshot(project):
    """The files of every host and of the control node's home."""
    own = [str(path) for path in project.home.rglob("*")]
    found = {
        f"{host.name}:{line}" for host in project.bed.hosts for line in host.run(_FILES).stdout.split("\n")
    }
    return found | set(own)


def changed_tasks(said):
    """The hosts and tasks that Ansible's output calls changed."""
    found, task = set(), None
    for line in said.splitlines():
        if named := re.match(r"TASK \[(.*)\]", line):
            task = named[1]
        elif host := re.match(r"changed: \[([^\] ]+)", line):
            found.add((host[1], task))
    return found


def run(project, *arguments, expect=0, command="up"):
    done = project.cli(command, "--diff", "--json", "-v", *arguments, expect=expect)
    verdict = json.loads(done.stdout)
    done.rows, done.notes = {row["host"]: row for row in verdict["hosts"]}, verdict.get("notes")
    done.tasks = changed_tasks(done.stderr)
    return done


def foreseen_and_done(project, *arguments, command="up"):
    """Both runs. The check must change nothing, and name the tasks that the real run then changes."""
    before = snapshot(project)
    checked = run(project, "--check", *arguments, expect=1, command=command)
    assert not (touched := snapshot(project) ^ before), touched
    done = run(project, *arguments, command=command)
    assert checked.tasks == done.tasks != set(), (checked.tasks - done.tasks, done.tasks - checked.tasks)
    return checked, done


def assert_clean(project, *flags, command="up"):
    clean = run(project, "--check", *flags, expect=None, command=command)
    assert clean.returncode == 0 and not clean.tasks, clean.stdout + clean.stderr[-3000:]


def assert_steps(done, host, *parts):
    """The host's steps are just these: each holds its part."""
    steps = done.rows[host]["steps"]
    assert len(steps) == len(parts) and all(part in step for part, step in zip(parts, steps, strict=True)), (
        steps
    )


def interrupted_in_turn(project, actions=""):
    """Deploy again and again, each time killed at one task later. Returns those tasks, and the last run."""
    record = project.folder / "interrupted"
    record.write_text("")
    env = {
        "ANSIBLE_CALLBACK_PLUGINS": str(Path(__file__).parent / "callbacks"),
        "ANSIBLE_LOCAL_TEMP": str(project.folder / "ansible"),  # a killed run leaves its folder
        "INTERRUPTED": str(record),
        "INTERRUPT_AT": actions,
    }
    for count in itertools.count(1):
        done = project.playbook(env=env, expect=None)
        if done.returncode != -signal.SIGKILL:
            break
        assert len(record.read_text().splitlines()) == count
    assert done.returncode == 0, f"after {record.read_text()}: {done.output[-4000:]}"
    return record.read_text().splitlines(), done
