"""Admission, epochs and the HTTP API. Imports neither torch nor numpy."""
