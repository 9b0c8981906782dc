"""What the command line makes of the way in which a playbook ends."""

from tests.deploy.project import Project


def test_a_playbook_that_is_killed_fails_the_command(tmp_path):
    project, inventory = Project(tmp_path, None), tmp_path / "hosts.sh"
    inventory.write_text("#!/bin/sh\nkill -9 $PPID\n")
    inventory.chmod(0o755)

    assert "ansible-playbook was killed" in project.cli("probe", "-i", inventory, expect=1).stderr
