"""The roles that the manual offers, in a play with the user's inventory and no cluster file or ansible.cfg.

What needs a far end or root is in tests/data/test_roles.py and tests/source/test_on_hosts.py.
"""

import json
import re
import sys

import pytest
import yaml

from tests.libtorch.archive import small_archive

from .project import REPO, Project, changes

pytestmark = pytest.mark.slow
MANUAL = (REPO / "docs/deploy.md").read_text()
PUBLIC = re.findall(r"`(\w+)`", re.search(r"The roles (.*?) work alone", MANUAL, re.DOTALL)[1])
PROGRAM = '#include <stdio.h>\nint torch_answer(void);\nint main(void) { printf("%d", torch_answer()); }\n'


def play(project, *tasks, expect=0, **keywords):
    book = [{"hosts": "trainers", "gather_facts": False, "tasks": list(tasks), **keywords}]
    (project.folder / "play.yml").write_text(json.dumps(book))
    return project.run("ansible-playbook", "-i", "hosts.yml", "play.yml", expect=expect)


def role(name, **variables):
    return {"include_role": {"name": f"flodl.cluster.{name}"}, "vars": variables}


def holds(*conditions):
    return {"assert": {"that": list(conditions)}}


@pytest.fixture
def project(tmp_path):
    here = {"ansible_connection": "local", "ansible_python_interpreter": sys.executable}
    inventory = {"trainers": {"hosts": {"gpu1": {"mine": str(tmp_path / "gpu1")}}, "vars": here}}
    (tmp_path / "hosts.yml").write_text(yaml.safe_dump(inventory))
    project = Project(tmp_path, None)
    project.env["ANSIBLE_INJECT_FACT_VARS"] = "false"
    return project


def test_every_other_role_says_that_it_is_internal():
    specs = {file.parts[-3]: yaml.safe_load(file.read_text()) for file in REPO.glob("roles/*/meta/argu*")}
    titles = {name: spec["argument_specs"]["main"]["short_description"] for name, spec in specs.items()}
    assert titles.keys() == {folder.name for folder in REPO.glob("roles/*")}
    assert {name for name, title in titles.items() if not title.startswith("Internal.")} == set(PUBLIC)


def test_a_role_that_is_asked_for_nothing_leaves_the_host_alone(project):
    done = play(project, *(role(name) for name in PUBLIC if name != "probe"))
    assert changes(done) == {"gpu1": 0}


def test_data_takes_each_path_of_a_loop_and_names_one_that_is_missing(project, tmp_path):
    (tmp_path / "gpu1").mkdir()
    (tmp_path / "gpu1/sample").touch()
    found = {**role("data", flodl_data_path="{{ item }}"), "loop": ["/usr/share", "{{ mine }}"]}

    done = play(
        project, found, holds("flodl_data.path == mine"), role("data", flodl_data_path="/nowhere"), expect=2
    )

    assert "/nowhere does not exist. [data-missing]" in done.stdout
    assert "already in use" not in done.output


def test_the_roles_prepare_a_host_one_by_one_and_then_change_nothing(project, tmp_path):
    small_archive(tmp_path / "mirror")
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/main.c").write_text(PROGRAM)
    tasks = [
        role("packages", flodl_packages_programs=["cc"]),
        role("libtorch", flodl_libtorch_variant="cpu", flodl_libtorch_home="{{ mine }}"),
        role("source", flodl_source_home="{{ mine }}", flodl_source_bin="train"),
        role("probe", flodl_probe_libtorch_path="{{ mine }}/libtorch", flodl_probe_cpu=True),
        {
            "command": "{{ flodl_source_result.build.binary }}",
            "environment": {"LD_LIBRARY_PATH": "{{ flodl_libtorch_result.libtorch.folder }}/lib"},
            "register": "trained",
            "changed_when": False,
        },
        holds("trained.stdout == '42'", "ansible_facts.flodl_report.ready"),
    ]
    variables = {
        "flodl_libtorch_mirror": str(tmp_path / "mirror"),
        "flodl_source_from": f"file://{tmp_path}/tree",
        "flodl_source_build": "cc main.c -L$LIBTORCH_PATH/lib -ltorch -o train",
        "flodl_probe_skip_mount": True,
    }

    assert changes(play(project, *tasks, vars=variables, serial=1)) == {"gpu1": 2}
    assert changes(play(project, *tasks, vars=variables)) == {"gpu1": 0}
