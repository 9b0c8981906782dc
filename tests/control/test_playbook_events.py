"""What the commands show of a playbook's events."""

from flodl_deploy.cli.runner import Flags, _Watcher


def test_the_first_hosts_warning_is_shown_also_when_the_tasks_banner_comes_with_it(capsys):
    text = "\r\nTASK [Stop all that runs] ****\r\n[WARNING]: h1: mind this\r\nchanged: [h1]"
    data = {"host": "h1", "task_action": "flodl.cluster.teardown", "res": {}}

    _Watcher(Flags()).on_event({"event": "runner_on_ok", "event_data": data, "stdout": text})

    assert capsys.readouterr().err == "warning: h1: mind this\n"
