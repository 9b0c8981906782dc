"""Stops a cluster on one host, and removes what it installed there."""
