"""Installs libtorch in floDl's layout. `ensure.ensure_libtorch` is the way in."""
