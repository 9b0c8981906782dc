"""Which Python runs our modules on a host whose variables name none.

It is `python3` until that fails, as Rocky 8's does, and then the one that a search finds. Ansible's own
discovery would cost every host a login, fail on a shell's banner, and switch to each newer Python.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.release import __version__

from flodl_deploy.login import PYTHONS, first_python, reply_in

from ..module_utils.base.files import digest, write_atomically
from .forecast import run_folder

OLDEST = (3, 8) if __version__.startswith("2.19.") else (3, 9)  # that Ansible runs modules on
_SAY_WHICH = "import json, sys; print(); print(json.dumps([sys.executable]))"


@dataclass(frozen=True)
class Interpreter:
    host: str
    variables: Mapping[str, Any]
    template: Callable[[Any], Any]

    @property
    def named(self) -> str | None:
        """The one that the inventory or Ansible's configuration names."""
        name = self._setting("INTERPRETER_PYTHON")
        return None if not name or str(name).startswith("auto") else str(name)

    @property
    def path(self) -> str:
        return self.named or (self._note.read_text() if self._note.exists() else PYTHONS[0])

    def search(self, run: Callable[[str], str]) -> bool:
        """Look for another with `run`, which gives a command's output. Returns whether one was found."""
        if self.named or self._note.exists():
            return False
        names = list(dict.fromkeys([*PYTHONS, *map(str, self._setting("INTERPRETER_PYTHON_FALLBACK"))]))
        try:
            (found,) = reply_in(run(shlex.join(first_python(names, OLDEST, ["-ISc", _SAY_WHICH]))))
        except ValueError:
            return False
        write_atomically(self._note, found)
        return True

    def _setting(self, name: str) -> Any:
        return self.template(constants.config.get_config_value(name, variables=self.variables))

    @property
    def _note(self) -> Path:
        """Each task is a process of its own, so a file in the run's folder remembers the search."""
        place = [str(self.variables.get(name)) for name in ("ansible_host", "ansible_port")]
        return run_folder() / f"python-{digest([self.host, *place])}"


def lacks_python(result: Mapping[str, Any]) -> bool:
    """Whether a module did not start because its Python is missing or too old."""
    if not result.get("failed") or "refusal" in result:
        return False
    said = " ".join(str(result.get(key, "")) for key in ("msg", "module_stdout", "module_stderr"))
    missing = result.get("rc") in (126, 127)
    return missing or "requires Python" in said or "SyntaxError" in said
