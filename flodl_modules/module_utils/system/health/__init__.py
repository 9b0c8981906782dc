"""Whether a host's GPUs, and the links between them, are in working order."""
