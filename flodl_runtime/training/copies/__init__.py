"""Keeps a cohort's checkpoints on two hosts where they share no folder, and brings them to all at a start.

They go from host to host, and rank 0's host directs it. The controller's link carries heartbeats, may be a
tunnel, and is away during `down`.
"""
