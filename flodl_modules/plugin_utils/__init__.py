"""What happens on the control node."""

from .bytecode import keep_bytecode

if __name__.startswith("ansible_collections."):
    keep_bytecode()
