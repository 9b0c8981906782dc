"""A host's SSH keys for the machines that its recipe names (its far ends), and tests of that access."""
