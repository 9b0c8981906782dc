"""Every command that the manual shows is parsed by the real program."""

import argparse
import importlib.util
import re
import shlex
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from flodl_deploy.main import make_app

from .pages import PAGES, REPO

COMMANDS = typer.main.get_command(make_app()).commands
# At the start of a line, of a code span or of a substitution, up to whatever ends it.
START = r"(?:^ *(?:[$-] )?(?:sudo )?|`|\$\()(?:\.venv/bin/)?"


def shown(program):
    text = "\n".join(page.read_text() for page in PAGES)
    spans = (" ".join(span.split()) for span in re.findall(r"(?<!`)`[^`]+`(?!`)", text))  # may be wrapped
    code = "\n".join([*re.findall(r"^```.*?^```$|^ {4}[^\n]*", text, re.M | re.S), *spans])
    return sorted({words.strip() for words in re.findall(rf"{START}{program} ([^`\n)>#|]+)", code, re.M)})


@pytest.mark.parametrize("line", shown("fdl-deploy"))
def test_fdl_deploy_takes_it(line):
    name, *arguments = shlex.split(line)
    try:
        COMMANDS[name].make_context(name, arguments)
    except typer.BadParameter as error:
        # A sentence may name a command without its argument.
        assert (type(error).__name__, arguments) == ("MissingParameter", [])


@pytest.mark.parametrize("line", shown("ansible-playbook"))
def test_ansible_playbook_takes_it(line, monkeypatch):
    monkeypatch.setattr(sys, "intern", sys.intern)  # Ansible replaces it, and torch then refuses to import
    from ansible.cli.playbook import PlaybookCLI

    cli = PlaybookCLI(["ansible-playbook"])
    cli.init_parser()
    (playbook,) = cli.parser.parse_args(shlex.split(line)).args
    assert (REPO / re.sub(r"^flodl\.cluster\.(\w+)$", r"playbooks/\1.yml", playbook)).is_file()


@pytest.mark.parametrize("line", shown("ansible-doc"))
def test_ansible_doc_is_asked_for_what_exists(line):
    place = "roles/{}" if line.startswith("-t role ") else "flodl_modules/modules/{}.py"
    names = set(re.findall(r"flodl\.cluster\.(\w+)", line)) - {"NAME"}
    assert [name for name in names if not (REPO / place.format(name)).exists()] == []


@pytest.mark.parametrize("line", shown("make"))
def test_make_has_the_target(line):
    subprocess.run(["make", "--dry-run", *shlex.split(line)], cwd=REPO, capture_output=True, check=True)


@pytest.mark.parametrize("line", [line for line in shown("python -m") if line.startswith("benchmarks.")])
def test_the_benchmark_takes_it(line, monkeypatch):
    name, *arguments = shlex.split(line)

    def parse_and_stop(parser):
        assert parser.parse_known_args(arguments)[1] == []
        raise InterruptedError

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    assert importlib.util.find_spec(name)
    if arguments:
        with pytest.raises(InterruptedError):
            importlib.import_module(name).main()


def test_the_manual_shows_every_command():
    assert {line.split()[0] for line in shown("fdl-deploy")} == COMMANDS.keys()


def test_the_help_cuts_no_summary_short_and_explains_every_option():
    assert not re.search(
        r"\.\.\.$", CliRunner().invoke(make_app(), ["--help"]).output.partition("\n")[2], re.M
    )
    assert [(name, one.name) for name in COMMANDS for one in COMMANDS[name].params if not one.help] == []
