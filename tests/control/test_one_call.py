"""The survey that a deploy has answered in the probe's call, and the bytecode that a run keeps."""

import json
import os
import subprocess
import sys

from tests.probe.support import REPOSITORY, codes


def survey(folder, **more):
    arguments = {"cluster": "lab", "host": "h1", "home": str(folder / "home"), **more}
    (folder / "arguments").write_text(json.dumps({"ANSIBLE_MODULE_ARGS": arguments}))
    command = [sys.executable, "-m", "flodl_modules.modules.survey", folder / "arguments"]
    return json.loads(subprocess.run(command, capture_output=True, check=True, cwd=REPOSITORY).stdout)


def test_a_ready_host_answers_as_it_does_to_a_survey_alone(tmp_path):
    both, alone = survey(tmp_path, probe={"training": False}), survey(tmp_path)

    assert both["report"]["ready"]
    del alone["invocation"], alone["home"]["free"], both["survey"]["home"]["free"]
    assert both["survey"] == alone


def test_a_red_host_is_not_surveyed(tmp_path):
    reply = survey(tmp_path, probe={"training": False, "data_path": str(tmp_path / "absent")})

    assert codes(reply["report"]) and reply["survey"] is None


def test_a_survey_that_hangs_does_not_cost_the_report(tmp_path):
    release = tmp_path / "home/clusters/lab/hosts/h1/current"
    release.mkdir(parents=True)
    os.mkfifo(release / "release.json")
    writer = os.open(release / "release.json", os.O_RDWR)  # a reader waits until this is closed

    reply = survey(tmp_path, probe={"training": False}, patience=1)
    os.unlink(release / "release.json")
    os.close(writer)

    assert reply["report"]["ready"] and reply["survey"] is None
