"""The control node: a plain library, and the command line. Nothing here imports Ansible."""
