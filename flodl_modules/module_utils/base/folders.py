"""Creates the folders that the service's user cannot create for itself."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Sequence

from .account import Account


def ensure_folders(account: Account, paths: Sequence[str], *, check: bool) -> bool:
    """Only a missing folder is made and handed over. One that exists keeps its owner."""
    missing = [Path(path) for path in paths if not os.path.lexists(path)]
    for folder in [] if check else missing:
        mask = os.umask(0o022)  # or a strict umask would lock the user out of the parents
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            partial = folder.with_name(f".{folder.name}.partial")
            partial.mkdir(exist_ok=True)
        finally:
            os.umask(mask)
        os.chown(partial, account.uid, account.gid, follow_symlinks=False)
        partial.rename(folder)
    return bool(missing)
