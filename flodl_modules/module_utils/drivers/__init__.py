"""Installs and pins the GPU vendors' drivers."""
