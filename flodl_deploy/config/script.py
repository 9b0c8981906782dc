"""The keys that give a `torch` script its own launcher and secrets."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from string import Template

from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.script.launcher import VARIABLES

from .model import Cluster, Host
from .schema import Document
from .syntax import redact

LARGEST_SECRET = 64 << 10  # Linux starts no program with a variable of 128 KiB
_LAUNCHER, _SECRETS = ("deploy", "launcher"), ("deploy", "secrets")
_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>", "2>&1"}
_NO_SHELL = "No shell reads it. Put that in a script, and set `launcher: sh` to run the script."


def build_launcher(doc: Document) -> tuple[str, ...]:
    """The command's words, with their variables still in them."""
    try:
        words = shlex.split(doc.get(*_LAUNCHER, default="").replace("\\\n", " "))
    except ValueError as error:
        doc.flag(_LAUNCHER, "bad-value", f"deploy.launcher has no end: {error}.", "Close its quotes.")
        return ()
    for word in words:
        template = Template(word)
        if word in _OPERATORS:
            doc.flag(_LAUNCHER, "bad-value", f"deploy.launcher has the shell's `{word}`.", _NO_SHELL)
        elif not template.is_valid():
            doc.flag(_LAUNCHER, "bad-value", "deploy.launcher has a $ that starts no variable.", "Write $$.")
        for name in (name for name in template.get_identifiers() if name not in VARIABLES):
            fix = f"It may hold {', '.join(VARIABLES)}."
            doc.flag(_LAUNCHER, "bad-value", f"deploy.launcher has the unknown variable ${name}.", fix)
    if doc.get(*_LAUNCHER) and not (words and words[0] and {"=", "$"}.isdisjoint(words[0])):
        cause = "deploy.launcher does not begin with a program."
        doc.flag(_LAUNCHER, "bad-value", cause, "Name the program first, and set variables in deploy.env.")
    return tuple(words)


def secret_names(doc: Document, hosts: Iterable[Host]) -> tuple[str, ...]:
    names: list[str] = sorted(doc.get(*_SECRETS, default=()))
    if both := sorted({name for host in hosts for name in host.env}.intersection(names)):
        cause = f"{', '.join(both)} is in deploy.secrets, and also has a value in `env`."
        doc.flag(_SECRETS, "conflict", cause, "Remove it from `env`.")
    return tuple(names)


def secret_findings(cluster: Cluster) -> list[Finding]:
    findings = []
    for name in cluster.secrets:
        size = len(os.fsencode(os.environ.get(name, "")))
        if not 0 < size <= LARGEST_SECRET:
            fault = f"is over {LARGEST_SECRET >> 10} KiB" if size else "is unset or empty"
            cause = f"deploy.secrets names {redact(name)}, which {fault} on the control node."
            findings.append(Finding("secret-missing", cause, "Export it, or remove it from the list."))
    return findings


def secret_values(cluster: Cluster) -> dict[str, str]:
    """From this process's environment. They never become a variable or a fact of Ansible's."""
    if findings := secret_findings(cluster):
        raise Refusal(findings, permanent=True)
    return {name: os.environ[name] for name in cluster.secrets}
