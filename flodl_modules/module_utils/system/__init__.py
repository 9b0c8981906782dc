"""The host's own hardware and tools."""
