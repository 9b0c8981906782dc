"""Serving on one GPU, against the limits of that card and against peers."""
