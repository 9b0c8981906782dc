"""The modules that prepare a training host, from their options to their results."""
