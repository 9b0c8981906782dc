"""What holds for every module of the collection."""

import importlib
import json
import re
import sys

import pytest
import yaml

from flodl_modules.plugin_utils.documentation import section
from tests.deploy.project import REPO, Project

pytestmark = pytest.mark.slow
MODULES = sorted(file.stem for file in REPO.glob("flodl_modules/modules/[a-z]*.py"))


@pytest.mark.parametrize("module", MODULES)
def test_a_module_documents_what_it_returns(module):
    returned = section(REPO / f"flodl_modules/modules/{module}.py", "RETURN")
    assert returned
    assert all(value.keys() >= {"description", "type", "returned"} for value in returned.values())


def test_every_module_refuses_an_unknown_option_by_name(tmp_path):
    site = {"cluster": "lab", "host": "here"}
    required = {"retire": site, "deep": site}  # Ansible reports what is missing first
    tasks = [
        {f"flodl.cluster.{name}": {**required.get(name, {}), "colour": "red"}, "register": f"of_{name}"}
        for name in MODULES
    ]
    messages = ", ".join(f"'{name}': of_{name}.msg | default('')" for name in MODULES)
    tasks.append({"copy": {"dest": str(tmp_path / "said"), "content": "{{ {" + messages + "} | to_json }}"}})
    play = {"hosts": "all", "gather_facts": False, "ignore_errors": True, "tasks": tasks}
    (tmp_path / "play.yml").write_text(json.dumps([play]))
    python = f"ansible_python_interpreter={sys.executable}"

    Project(tmp_path, None).run("ansible-playbook", "-i", "here,", "-c", "local", "-e", python, "play.yml")

    said = json.loads((tmp_path / "said").read_text())
    assert [name for name in MODULES if "colour" not in said[name]] == []


def tasks_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from tasks_in(item)


def test_our_own_tasks_give_only_known_options():
    files = [*REPO.glob("roles/*/tasks/*.yml"), *REPO.glob("playbooks/*.yml")]
    calls = [
        (key.removeprefix("flodl.cluster."), given)
        for task in tasks_in([yaml.safe_load(file.read_text()) for file in files])
        for key, given in task.items()
        if key.startswith("flodl.cluster.")
    ]
    assert calls
    for module, given in calls:
        importlib.import_module(f"flodl_modules.action.{module}").ActionModule.refuse_unknown(given or {})


def test_plugins_reach_shared_code_by_one_name_so_that_there_is_one_refusal_class():
    """Ansible imports them under the collection's name, where a relative import would load a second copy."""
    files = [*REPO.glob("flodl_modules/action/*.py"), *REPO.glob("flodl_modules/inventory/*.py")]
    files += REPO.glob("flodl_modules/lookup/*.py")
    other_name = re.compile(r"^ *(from \.\.|(from|import) ansible_collections)", re.MULTILINE)
    assert files
    assert [file.name for file in files if other_name.search(file.read_text())] == []
