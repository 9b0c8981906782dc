"""Keeps clients' connections through a controller's restart, or passes them to the active controller."""
