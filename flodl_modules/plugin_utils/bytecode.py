"""Has Python's own loader import our helpers into Ansible, whose loader compiles each file in every run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, ModuleSpec, SourceFileLoader

_ROOT = "ansible_collections.flodl.cluster.plugins."
_HELPERS = (_ROOT + "module_utils.", _ROOT + "plugin_utils.")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not (path and name.startswith(_HELPERS)):
            return None
        return FileFinder(path[0], (SourceFileLoader, SOURCE_SUFFIXES)).find_spec(name)


def keep_bytecode() -> None:
    sys.meta_path.insert(0, _Finder)
