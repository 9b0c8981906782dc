"""Tells a file that a script keeps open, such as its metrics, from one that it is saving. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .files import Snapshot, Stamp, View, is_numbered, merged

LONGEST_SAVE = 300.0  # seconds for which a file that looks like part of a checkpoint is taken for one


class OpenFiles:
    """Follows the files that are open for writing through one cohort. `pause` ends a save."""

    def __init__(self, pause: float) -> None:
        self._pause = pause
        self._files: Snapshot = {}  # at the last look
        self._opened: dict[str, float] = {}
        self._changed: dict[str, float] = {}
        self._saved: set[str] = set()  # written and closed in this cohort
        self._staying: set[str] = set()

    def leave_out(self, now: float, views: Sequence[View], kept: Snapshot) -> list[View]:
        """The views without the files that stay open, which are in no checkpoint until they are closed.

        Such a file was open well before another began to be written, or it rests and has lost nothing.
        """
        files, opened = merged(views), {path: cut for view in views for path, cut in view.open.items()}
        changed = {path for path in files if files[path] != self._files.get(path)}
        begun = changed - self._opened.keys()
        self._files = files
        self._opened = {path: self._opened.get(path, now) for path in opened}
        self._changed = {path: now if path in changed else self._changed.get(path, now) for path in opened}
        self._saved |= {path for view in views for path in view.files.keys() - view.inherited - opened.keys()}
        self._saved &= files.keys()
        self._staying &= opened.keys()
        for path, is_cut_short in opened.items():
            seems_a_save = is_cut_short or is_numbered(path) or path in self._saved
            patience = LONGEST_SAVE if seems_a_save else self._pause
            outlasts = bool(begun) and now - self._opened[path] >= patience
            rests = now - self._changed[path] >= patience and _size(files, path) >= _size(kept, path)
            if outlasts or rests:
                self._staying.add(path)
        return [
            replace(view, files={path: one for path, one in view.files.items() if path not in self._staying})
            for view in views
        ]


def _size(files: Snapshot, path: str) -> int:
    return max((Stamp.of(version).size for version in files.get(path, ())), default=0)
