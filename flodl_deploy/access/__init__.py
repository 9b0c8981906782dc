"""Authorizes hosts' keys at far ends: the machines that they log in to for a tunnel, data or a source."""
