"""Writes the collection's `ignore-VERSION.txt` files: the rules of ansible-test that we depart from, and why.

    python tests/sanity/ignores.py COLLECTION

ansible-test wants a line for each file and rule, in a list for each of its versions.
"""

import ast
import sys
from pathlib import Path

CONTROL_PYTHONS = {
    "2.19": ["3.11", "3.12", "3.13"],
    "2.20": ["3.12", "3.13", "3.14"],
    "2.21": ["3.12", "3.13", "3.14"],
    "2.22": ["3.13", "3.14", "3.15"],
}
ON_CONTROL_NODE = ["action/*", "inventory/*", "lookup/*", "plugin_utils/**/*"]
PROGRAMS = [
    "module_utils/access/confine",
    "module_utils/access/relay",
    "module_utils/agent/health",
    "module_utils/agent/join",
    "module_utils/agent/torchrun",
    "module_utils/base/lock_holder",
    "module_utils/base/receiver",
    "module_utils/network/daemon",
    "module_utils/probe/deep_worker",
]


def asserts(node):
    return isinstance(node, ast.Assert)


def discards(node):
    if isinstance(node, ast.FunctionDef):
        return any(argument.arg == "_" for argument in node.args.args)
    return isinstance(node, ast.Name) and node.id == "_"


def departures(plugins, pythons):
    """Each rule, with the reason and the files."""

    def named(*patterns):
        found = (file for pattern in patterns for file in sorted(plugins.glob(f"{pattern}.py")))
        return [file for file in found if file.name != "__init__.py"]

    def having(wanted):
        return [file for file in named("**/*") if any(map(wanted, ast.walk(ast.parse(file.read_bytes()))))]

    documented = named("modules/*", "inventory/*", "lookup/*")
    yield "validate-modules:missing-gplv3-license", "the licence is MIT", documented
    for python in pythons:
        reason = "needs the Python package flodl-deploy, which ansible-test does not install"
        yield f"import-{python}!skip", reason, named(*ON_CONTROL_NODE)
    yield "no-assert", "narrows a type for mypy", having(asserts)
    yield "pylint:disallowed-name", "_ names an unused value, and gettext is not in use", having(discards)
    yield "pylint:ansible-bad-function", "a program of its own, which prints and exits", named(*PROGRAMS)
    reason = "the generator is a context manager itself, so it is always finished"
    yield "pylint:contextmanager-generator-missing-cleanup", reason, named("module_utils/agent/tunnel")
    yield "shebang", "sshd runs a copy of it", named("module_utils/access/confine")
    yield "pylint:unnecessary-negation", "refuses NaN too", named("module_utils/source/job")
    yield "pylint:dangerous-default-value", "os.environ is only read", named("module_utils/system/gpus/amd")
    yield "pylint:unidiomatic-typecheck", "a bool is no int here", named("module_utils/system/gpus/detection")


def write_ignores(collection):
    folder = collection / "tests/sanity"
    folder.mkdir(parents=True)
    for version, pythons in CONTROL_PYTHONS.items():
        lines = [
            f"{file.relative_to(collection)} {rule} # {reason}\n"
            for rule, reason, files in departures(collection / "plugins", pythons)
            for file in files
        ]
        (folder / f"ignore-{version}.txt").write_text("".join(lines))


if __name__ == "__main__":
    write_ignores(Path(sys.argv[1]))
