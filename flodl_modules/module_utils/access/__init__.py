"""A host's own keys to the far ends that its recipe names, and the trial of that access."""
