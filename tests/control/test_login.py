"""Our commands under the login shells that people have."""

import inspect
import json
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_deploy.login import first_python, python_command, reply_in
from flodl_modules.module_utils.base import lock_holder, receiver
from flodl_modules.plugin_utils.fleet.other_host import OtherHost


@pytest.fixture(scope="module", params=["sh", "bash", "tcsh", "fish"])
def login(request, tmp_path_factory):
    """Runs words as sshd does those that Ansible has wrapped, after a banner with no line break."""
    shell = shutil.which(request.param) or pytest.skip(f"needs {request.param}")
    env = {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": "/nowhere"}

    def run(words, input=""):
        command = f"/usr/bin/printf Welcome; /bin/sh -c {shlex.quote(shlex.join(words))}"
        return subprocess.run([shell, "-c", command], input=input, env=env, capture_output=True, text=True)

    return run


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.text("!'\"\\\n\t$`{}~*% a", max_size=30))
def test_a_programs_text_arrives_unchanged(login, text):
    source = f"import json\n# it's!\nprint()\nprint(json.dumps([{text!r}]))\nprint('Goodbye')"

    assert reply_in(login(python_command(source, sys.executable)).stdout) == [text]


def test_the_receiver_and_the_lock_holder_run(login, tmp_path):
    (tmp_path / "file").write_text("content")
    request = json.dumps({"read": str(tmp_path / "file"), "user": "root", "stall": 60})

    read = login(python_command(inspect.getsource(receiver), sys.executable), f"{request}\n")
    held = login(python_command(inspect.getsource(lock_holder), None), '{"silence": 60}\n')

    assert reply_in(read.stdout) == {"text": "content"}
    assert "flodl-lock ready" in held.stdout.splitlines()


@pytest.mark.parametrize("named", [None, sys.executable, f"/usr/bin/env {sys.executable} -u"])
def test_an_interpreter_may_be_named_with_more_words(named):
    host = SimpleNamespace(interpreter=SimpleNamespace(named=named), command=list)

    assert subprocess.check_output(OtherHost.python(host, "print('ran')"), text=True) == "ran\n"


def test_a_host_without_a_python_that_is_new_enough_says_so(login):
    done = login(first_python(["absent", sys.executable], (4, 0), ["-c", "print('ran')"]))

    assert (done.returncode, done.stdout) == (127, "Welcome") and "no Python 4.0" in done.stderr
