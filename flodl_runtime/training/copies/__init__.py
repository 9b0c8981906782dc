"""Keeps a cohort's checkpoints on two hosts where they share no folder, and brings them to all at a start."""
