"""A task reaches another host with that host's own connection settings."""

import json
import sys

import yaml

from tests.deploy.project import Project

ACTION = """
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.fleet.other_host import OtherHost

class ActionModule(ClusterAction):
    def act(self):
        seen = {}
        for name, settings in (("far", None), ("gone", {"ansible_user": "old", "ansible_become": "no"})):
            link = OtherHost.to(self, name, settings)._connection
            sudo = link.become
            become = sudo and [sudo.name, *map(sudo.get_option, ["become_user", "become_pass"])]
            options = map(link.get_option, ["port", "remote_user", "reconnection_retries", "timeout"])
            seen[name] = [link.transport, *options, become, link._shell.get_option("remote_tmp")]
        return {"seen": seen}
"""


def test_a_call_takes_the_other_hosts_login_and_not_the_tasks(tmp_path):
    project = Project(tmp_path, None)
    (tmp_path / "action_plugins").mkdir()
    (tmp_path / "action_plugins/others.py").write_text(ACTION)
    far = {
        "ansible_host": "127.0.0.1",
        "ansible_port": "{{ 2200 + 22 }}",
        "ansible_user": "{{ omit }}",
        "ansible_become_method": "su",
        "ansible_become_user": "svc",
        "ansible_become_password": "theirs",
        "ansible_remote_tmp": "/var/tmp/far",
    }
    here = {"ansible_connection": "local", "ansible_port": 7, "ansible_become_password": "ours"}
    here["ansible_python_interpreter"] = sys.executable
    (tmp_path / "hosts.yml").write_text(yaml.safe_dump({"all": {"hosts": {"here": here, "far": far}}}))
    tasks = [
        {"others": {}, "become": True, "timeout": 500, "register": "asked"},
        {"copy": {"dest": str(tmp_path / "seen"), "content": "{{ asked.seen | to_json }}"}},
    ]
    (tmp_path / "play.yml").write_text(json.dumps([{"hosts": "here", "gather_facts": False, "tasks": tasks}]))
    # The name `gone` is in no inventory. This keeps ssh's look at its route on this machine.
    (tmp_path / "ssh_config").write_text("HostName 127.0.0.1\n")

    project.run("ansible-playbook", "-i", "hosts.yml", "--ssh-common-args=-F ssh_config", "play.yml")

    assert json.loads((tmp_path / "seen").read_text()) == {
        "far": ["ssh", 2222, None, 0, 10, ["su", "svc", "theirs"], "/var/tmp/far"],
        "gone": ["ssh", None, "old", 0, 10, None, "~/.ansible/tmp"],
    }
