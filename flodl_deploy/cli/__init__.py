"""The `fdl-deploy` command, which runs the playbooks."""
