"""What our action, inventory and lookup plugins share: all that touches Ansible on the control node."""
