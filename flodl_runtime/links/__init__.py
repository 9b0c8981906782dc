"""Secure connections, and who is at their other end."""
