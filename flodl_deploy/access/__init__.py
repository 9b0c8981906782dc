"""What the control node does at a far end, on behalf of a host."""
