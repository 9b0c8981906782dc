"""Our modules run from payloads of our own, kept in a folder that nobody else can have written."""

import contextlib
import importlib
import json
import shlex
import subprocess
import sys
from functools import partial
from importlib.util import MAGIC_NUMBER

import pytest
from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

from flodl_modules.module_utils.base import launch
from flodl_modules.plugin_utils import payloads
from flodl_modules.plugin_utils.interpreter import lacks_python
from tests.deploy.project import REPO, Project

HOST_MODULES = sorted(
    file.stem for file in REPO.glob("flodl_modules/modules/*.py") if "\ndef main(" in file.read_text()
)
SAMPLES = [None, True, 0, 7, 2.5, "", "7", " yes ", "present", [], ["a"], [1], [True], [{}], {}, {"a": 1}]


@pytest.mark.slow
def test_a_later_run_uses_the_kept_payload_unless_others_could_have_written_it(tmp_path):
    project = Project(tmp_path, None)
    project.env["ANSIBLE_LOCAL_TEMP"] = str(tmp_path / "ansible")
    (tmp_path / "hosts.ini").write_text(
        f"here ansible_connection=local ansible_python_interpreter={sys.executable}"
    )

    def probes():
        return '"cores"' in project.cli("probe", "--cpu", "--json", "-i", "hosts.ini", expect=None).stdout

    assert probes()
    (kept,) = tmp_path.glob("ansible/flodl-payloads-*/*modules.probe-*")
    kept.write_text("not a payload")
    assert not probes()
    kept.parent.chmod(0o777)
    assert probes()


@pytest.mark.slow
def test_without_pipelining_a_module_gets_its_environment_and_ansible_converts_an_option(tmp_path):
    site = {"cluster": "lab", "host": "here", "home": None}
    tasks = [
        {"flodl.cluster.survey": site, "register": "ours"},
        {"flodl.cluster.logs": {**site, "lines": "5"}},
        {"assert": {"that": f"ours.flodl_home == '{tmp_path}/chosen'"}},
    ]
    play = {"hosts": "all", "gather_facts": False, "environment": {"FLODL_HOME": f"{tmp_path}/chosen"}}
    (tmp_path / "play.yml").write_text(json.dumps([{**play, "tasks": tasks}]))
    local = ["-i", "here,", "-c", "local", "-e", f"ansible_python_interpreter={sys.executable}"]

    done = Project(tmp_path, None).run("ansible-playbook", *local, "-vvv", "play.yml")

    assert "/flodl_survey" in done.stdout and "AnsiballZ_survey" not in done.stdout
    assert "AnsiballZ_logs" in done.stdout


def launched(data, cwd):
    """With no site-packages, so that all must come from the payload."""
    command = [sys.executable, "-IS", "-c", payloads.BOOTSTRAP]
    done = subprocess.run(command, input=data, capture_output=True, cwd=cwd, check=False)
    return payloads.result_in({"rc": done.returncode, "stdout": done.stdout.decode(), "stderr": done.stderr})


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.setattr(payloads, "run_folder", lambda: tmp_path / "run")
    return partial(payloads.module_input, check_mode=True, diff=False)


@pytest.mark.slow
@pytest.mark.parametrize("module", HOST_MODULES)
def test_a_payload_holds_all_that_its_module_imports(call, module, tmp_path):
    assert launched(call(module, {"colour": "red"}), tmp_path) is None  # it got as far as its arguments


def test_a_host_with_another_python_compiles_the_source(call, tmp_path):
    data = call("probe", {"cpu": True, "require_ready": False})
    other = data.replace(MAGIC_NUMBER.hex().encode(), b"00000000").replace(b'"code": [', b'"lost": [')

    assert launched(other, tmp_path)["report"]["checks"].keys() >= {"host", "gpus"}


def test_a_secret_option_is_masked_in_the_result(call, tmp_path):
    site = {"cluster": "lab", "host": "here", "home": str(tmp_path)}

    result = launched(call("access", {**site, "user": "hush-hush", "farm_key": "hush-hush"}), tmp_path)

    assert result["failed"] and "deploy.user is ********" in result["msg"]
    assert "hush-hush" not in json.dumps(result)


def test_a_killed_module_is_not_taken_for_a_missing_python():
    command = shlex.join([sys.executable, "-IS", "-c", payloads.BOOTSTRAP])
    program = ascii("import os; os.kill(os.getpid(), 9)")

    done = subprocess.run(
        ["bash", "-c", f"{command} && sleep 0"], input=program, capture_output=True, text=True, check=False
    )

    assert "sys.version_info" in done.stderr  # the shell has repeated the command
    result = payloads.result_in({"rc": done.returncode, "stdout": done.stdout, "stderr": done.stderr})
    assert result["failed"] and not lacks_python(result)


def test_a_host_cannot_give_ansible_orders():
    said = {
        "steps": [],
        "ansible_facts": {"ansible_connection": "local"},
        "add_host": {},
        "_ansible_notify": [],
    }

    result = payloads.result_in({"rc": 0, "stdout": "Welcome\n" + json.dumps({"result": said}), "stderr": ""})

    assert result == {"changed": False, "steps": []}


def test_what_the_launcher_takes_is_what_ansible_would_make_of_it(monkeypatch):
    monkeypatch.setattr(launch, "_end", sys.exit)
    modules = (importlib.import_module(f"flodl_modules.modules.{name}") for name in HOST_MODULES)
    options = {repr(rules): rules for one in modules for rules in getattr(one, "ARGUMENTS", {}).values()}
    for rules in options.values():
        taken = 0
        for given in [{}, *({"a": value} for value in [*SAMPLES, *rules.get("choices", ())])]:
            with contextlib.suppress(SystemExit):
                ours = launch.ArgumentSpecValidator({"a": rules}).validate(given)
                theirs = ArgumentSpecValidator({"a": rules}).validate(given)
                assert (repr(ours.validated_parameters), []) == (
                    repr(theirs.validated_parameters),
                    theirs.error_messages,
                )
                taken += bool(given)
        assert taken, rules
