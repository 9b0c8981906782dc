"""Runs one of the collection's playbooks through ansible-runner, and collects what happened."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import shlex
import signal
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from flodl_modules.module_utils.base.diffs import hide_url_secrets
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.progress import PROGRESS_MARK

from ..config import Cluster
from ..lifetime import STARTER
from .common import note, progress, unified
from .settings import ansible_environment

GRACE = 5.0  # seconds that Ansible gets to stop its workers after Ctrl-C
NO_TARGET = "leaves us with no hosts to target"  # Ansible says so before any plugin of ours sees the limit
# With display_skipped_hosts off, a task's banner comes with its first result, ahead of that one's warnings.
_LATE_BANNER = re.compile(r"\A\s*TASK \[.*\s*")


@dataclass(frozen=True)
class Flags:
    """What passes through to ansible-playbook."""

    inventories: Sequence[str] | None = None
    limit: str | None = None
    ask_become_pass: bool = False
    ask_vault_pass: bool = False
    vault_password_file: Path | None = None
    vault_ids: Sequence[str] | None = None
    verbose: int = 0
    check: bool = False
    diff: bool = False

    def arguments(self) -> list[str]:
        valued = [
            *(("--inventory", source) for source in self.inventories or ()),
            *(("--vault-id", identity) for identity in self.vault_ids or ()),
            ("--limit", self.limit),
            ("--vault-password-file", self.vault_password_file),
        ]
        switches = {
            "--ask-become-pass": self.ask_become_pass,
            "--ask-vault-pass": self.ask_vault_pass,
            "--check": self.check,
            "--diff": self.diff,
            "-" + "v" * (self.verbose - 1): self.verbose > 1,
        }
        return [f"{flag}={value}" for flag, value in valued if value] + [*filter(switches.get, switches)]

    def passwords(self) -> dict[str, str]:
        """Ansible's prompts with the user's answers."""
        prompts = {"BECOME password": self.ask_become_pass, "Vault password": self.ask_vault_pass}
        return {
            f"{prompt}.*:\\s*$": getpass.getpass(f"{prompt}: ") for prompt in filter(prompts.get, prompts)
        }


@dataclass
class Outcome:
    rc: int = 0
    # The last result of each action, such as "flodl.cluster.plan", on each host.
    results: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    refusals: dict[str, Refusal] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    steps: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # what changed, by host
    diffs: dict[str, str] | None = None  # by host; None without --diff
    output: list[str] = field(default_factory=list)  # what Ansible printed outside any task

    @property
    def exit_code(self) -> int:
        if not self.rc:
            return 0
        return max((refusal.exit_code for refusal in self.refusals.values()), default=2)

    @property
    def hosts(self) -> list[str]:
        """Those that took part."""
        return sorted({host for results in self.results.values() for host in results})

    def result(self, module: str) -> Any:
        """The result of one of our actions that runs once."""
        return next(iter(self.results[f"flodl.cluster.{module}"].values()), None)

    def explain(self) -> None:
        """Print each failure once, under the hosts that it struck."""
        hosts = defaultdict(list)
        for host, refusal in self.refusals.items():
            hosts[str(refusal)].append(host)
        for text, names in hosts.items():
            note(f"\nerror on {', '.join(names)}:\n{textwrap.indent(text, '  ')}")
        if self.rc and not self.refusals:
            note("\n".join(self.output[-30:]))


class _Watcher:
    """Follows a run's events, and passes Ctrl-C on."""

    def __init__(self, flags: Flags) -> None:
        self.outcome = Outcome(diffs=defaultdict(str) if flags.diff else None)
        self.flags = flags
        self.pid: int | None = None
        self.interrupted_at: float | None = None

    def on_event(self, event: Mapping[str, Any]) -> bool:
        kind, data, text = event.get("event", ""), event.get("event_data", {}), event.get("stdout", "")
        text = hide_url_secrets(text)  # with -v, results show the settings
        if kind == "playbook_on_start":
            self.pid = event.get("pid")
        if kind.startswith("runner_") and not self.flags.verbose:
            text = _LATE_BANNER.sub("", text)
        if text and self.flags.verbose:
            note(text)
        elif text.startswith(PROGRESS_MARK):
            progress(text.removeprefix(PROGRESS_MARK))
        elif text.startswith("[WARNING]: Could not match supplied host pattern, ignoring: "):
            note(f"warning: no host or group is named {text.partition('ignoring: ')[2]}")
        elif text.startswith("[WARNING]"):
            # One event holds all of a task's warnings, and then the line with its result.
            warnings = re.split(r"\s+^(?:ok|changed|fatal): \[", text, maxsplit=1, flags=re.MULTILINE)[0]
            note(re.sub(r"^\[WARNING\]", "warning", warnings, flags=re.MULTILINE))
        elif text and not kind.startswith(("runner_", "playbook_")):
            self.outcome.output.append(text)
        if kind in ("runner_on_ok", "runner_on_failed", "runner_on_unreachable"):
            self._record(kind, data)
        return False  # keep no event on disk

    def _record(self, kind: str, data: Mapping[str, Any]) -> None:
        host, result = data["host"], data.get("res") or {}
        self.outcome.results[data.get("resolved_action") or data["task_action"]][host] = result
        for other, steps in result.get("steps_by_host", {}).items():
            self.outcome.changed.add(other)
            self.outcome.steps[other] += steps
        if result.get("changed") and "steps_by_host" not in result:
            self.outcome.changed.add(host)
            for entry in (entry for entry in result.get("results", [result]) if entry.get("changed")):
                self.outcome.steps[host] += entry.get("steps") or [data.get("task", "")]
                if self.outcome.diffs is not None:
                    self.outcome.diffs[host] += unified(entry)
        if kind != "runner_on_ok" and not data.get("ignore_errors") and "rollback" not in result:
            failed = [entry for entry in (result, *result.get("results", ())) if "refusal" in entry]
            other = refuse("task-failed", f"{data.get('task')}: {result.get('msg')}", "Run again with -v.")
            refusal = Refusal.from_json(failed[0]["refusal"]) if failed else other
            for name, share in refusal.by_host(self.outcome.hosts, [host]).items():
                self.outcome.refusals.setdefault(name, share)

    def interrupt(self, *_: object) -> None:
        self.interrupted_at = self.interrupted_at or time.monotonic()
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGINT)

    def must_kill(self) -> bool:
        if self.interrupted_at is None:
            return False
        return self.pid is None or time.monotonic() - self.interrupted_at > GRACE


def run_playbook(
    name: str, cluster: Cluster | None, flags: Flags | None = None, variables: Mapping[str, Any] | None = None
) -> Outcome:
    """Run flodl.cluster.NAME on the cluster's hosts, or with no cluster on `flags.inventories`."""
    import ansible_runner

    flags = flags or Flags()
    watcher = _Watcher(flags)
    passwords = flags.passwords()
    sources = [f"--inventory={cluster.path}"] if cluster else []
    handlers = {
        number: signal.signal(number, watcher.interrupt) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with tempfile.TemporaryDirectory(prefix="fdl-deploy-") as private, _nameless_file() as sink:
            artifacts = Path(private, "artifacts", "run")
            artifacts.mkdir(parents=True)
            # ansible-runner records the environment there, tokens included. It also changes the file's
            # mode, so /dev/null will not do.
            (artifacts / "command").symlink_to(f"/dev/fd/{sink.fileno()}")
            extra = Path(private, "variables.yml")
            extra.write_text(_as_text(variables or {}))
            run = ansible_runner.run(
                private_data_dir=private,
                ident="run",
                project_dir=os.getcwd(),
                playbook=f"flodl.cluster.{name}",
                cmdline=shlex.join([*sources, *flags.arguments(), f"--extra-vars=@{extra}"]),
                envvars=_environment(cluster),
                passwords=passwords,
                settings={"pexpect_timeout": 0.2},
                suppress_env_files=True,
                quiet=True,
                event_handler=watcher.on_event,
                cancel_callback=watcher.must_kill,
            )
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if watcher.interrupted_at:
        raise KeyboardInterrupt
    if run.rc is None:  # ansible-runner's word for an end by a signal
        fix = "Run the command again. If nothing else says why, check this machine's memory."
        log = "\n".join(watcher.outcome.output[-30:])
        raise refuse("killed", "ansible-playbook was killed before it ended.", fix, log=log)
    if run.rc and flags.limit and NO_TARGET in " ".join(" ".join(watcher.outcome.output).split()):
        raise _no_match(flags.limit, cluster)
    watcher.outcome.rc = run.rc
    return watcher.outcome


def _no_match(limit: str, cluster: Cluster | None) -> Refusal:
    names = [host.name for host in cluster.hosts] if cluster else []
    fix = (
        f"Name some of {', '.join(names)}, or a group."
        if names
        else "Name a host or a group of the inventory."
    )
    return refuse("no-hosts", f"--limit {limit} matches no hosts.", fix, permanent=True)


def _nameless_file() -> IO[bytes]:
    return (
        os.fdopen(os.memfd_create("sink"), "wb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
    )


def _as_text(variables: Mapping[str, Any]) -> str:
    """YAML in which no value is taken for a template."""
    import yaml

    class Dumper(yaml.SafeDumper):
        pass

    def represent(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
        return dumper.represent_scalar("!unsafe" if "{" in text else "tag:yaml.org,2002:str", text)

    Dumper.add_representer(str, represent)
    return yaml.dump(dict(variables), Dumper=Dumper)


def _environment(cluster: Cluster | None) -> dict[str, str]:
    # ansible-runner looks for ansible-playbook on PATH, and ours lies beside this interpreter.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    settings = ansible_environment(len(cluster.hosts) if cluster else 0)
    for name in {"ANSIBLE_FORKS", "ANSIBLE_PIPELINING"} & os.environ.keys():
        del settings[name]
    settings["MAX_EVENT_RES"] = str(sys.maxsize)  # ansible-runner would blank a large cluster's results
    return {**settings, "PATH": path, STARTER: str(os.getpid())}
