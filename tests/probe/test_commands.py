import json
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.cli.probe_view import junit_xml
from flodl_modules.module_utils.base.findings import Finding
from flodl_modules.module_utils.probe.report import blank_report, conclude

from .support import BIN, checked, codes, command_env

pytestmark = pytest.mark.slow


@pytest.fixture
def command(machine, tmp_path):
    def command(*arguments):
        env = command_env(FLODL_HOME=str(machine.home), FLODL_HOST_NAME="box", FLODL_TESTING_GPU_JSON="[]")
        argv = [BIN / "fdl-deploy", *arguments]
        return subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True, check=False)

    return command


def test_with_no_file_this_machine_is_reported_on_one_line_as_flodl_does(machine, command):
    machine.libtorch()
    machine.write("data/part")

    red = command("probe", "--json", "--skip-mount")
    green = command("probe", "--json", "--cpu", "--strict", "--data-path", "machine/data")

    assert (red.returncode, codes(json.loads(red.stdout))) == (1, ["gpu-missing"])
    assert (green.returncode, green.stdout.count("\n")) == (0, 1)
    report = checked(json.loads(green.stdout))
    assert list(report)[:8] == [
        "host",
        "gpus",
        "libtorch",
        "data_path",
        "nccl",
        "issues",
        "warnings",
        "ready",
    ]
    assert (report["host"], report["data_path"]["path"]) == ("box", f"{machine.root}/data")


def test_no_result_is_too_large_for_ansible_runner(machine, tmp_path):
    (tmp_path / "fdl.cluster.yml").write_text("deploy: {hosts: {localhost: {}}}")
    env = command_env(FLODL_HOME=str(machine.home), MAX_EVENT_RES="1")
    argv = [BIN / "fdl-deploy", "probe", "--json", "--cpu"]

    done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert json.loads(done.stdout)["hosts"][0]["system"], done.stderr


def test_local_passes_over_the_nearest_file(tmp_path, command):
    (tmp_path / "fdl.cluster.yml").write_text("not: valid")

    done = command("probe", "--local", "--skip-mount")

    assert done.returncode == 1
    assert "[libtorch-missing]" in done.stdout
    assert done.stdout.endswith("Not ready: box (1 of 1).\n")


@pytest.mark.parametrize("arguments", [["--timeout", "0"], ["--local", "--bandwidth"], ["-f", "absent.yml"]])
def test_a_wrong_call_exits_2_and_leaves_no_earlier_junit_result(tmp_path, command, arguments):
    (tmp_path / "junit.xml").write_text("<testsuites/>")

    done = command("probe", "--junit", "junit.xml", *arguments)

    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr
    assert (tmp_path / "junit.xml").read_text() == ""
    assert [file.read_text() for file in tmp_path.glob("junit.xml.saved-*")] == ["<testsuites/>"]


def test_an_earlier_junit_report_of_ours_is_replaced(tmp_path, command):
    (tmp_path / "junit.xml").write_text(junit_xml([conclude(blank_report("b"), {"host": []}, strict=False)]))

    command("probe", "--junit", "junit.xml", "--timeout", "0")

    assert [file.read_text() for file in tmp_path.glob("junit.*")] == [""]


@given(st.text(st.characters(), min_size=1))
def test_any_text_makes_well_formed_junit(text):
    red = conclude(
        blank_report(text), {"gpus": [Finding("gpu-missing", text, text)], "host": []}, strict=False
    )
    absent = conclude(blank_report("b"), {"host": []}, strict=False)

    root = ElementTree.fromstring(junit_xml([red, absent]).encode())

    assert [root.get(total) for total in ("tests", "failures", "skipped")] == ["4", "1", "1"]


def test_init_overwrites_only_when_told(tmp_path, command):
    for name in ("fdl.cluster.yml", "ansible.cfg"):
        (tmp_path / name).write_text("# mine\n")

    refused = command("init", "localhost")
    assert (refused.returncode, (tmp_path / "fdl.cluster.yml").read_text()) == (2, "# mine\n")
    assert "--force" in refused.stderr

    command("init", "localhost", "-f", "other.yml")
    assert (tmp_path / "ansible.cfg").read_text() == "# mine\n"
    assert 'addr: "127.0.0.1:9100"' in (tmp_path / "other.yml").read_text()
    assert command("validate", "-f", "other.yml").returncode == 0

    said = command("init", "localhost", "--force").stderr
    saved = list(tmp_path.glob("*.saved-*"))
    assert [file.read_text() for file in saved] == ["# mine\n"] * 2 and all(
        file.name in said for file in saved
    )


def test_init_writes_a_training_file_for_a_module_here(tmp_path, command):
    assert "no script or module" in command("init", "localhost", "--train", "lab.train").stderr
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/train.py").touch()

    done = command("init", "localhost", "--train", "lab.train")

    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["Next: `fdl-deploy run`."]), done.stderr
    written = json.loads(command("validate", "--strict", "--json").stdout)
    assert (written["join"]["source"], written["deploy"]["workload"]) == (
        {"from": ".", "bin": "lab.train"},
        "torch",
    )


@pytest.mark.parametrize("host", ["a b", "h:port", "{{ x }}"])
def test_init_refuses_what_is_no_host(tmp_path, command, host):
    done = command("init", host)

    assert (done.returncode, list(tmp_path.glob("*.*"))) == (2, [])
    assert "is not a host" in done.stderr
