"""Progress lines on the control node."""

from ..module_utils.progress import Meter, Say

__all__ = ["PROGRESS_MARK", "Meter", "Say"]

PROGRESS_MARK = ">> "  # starts a line of Ansible's output that `fdl-deploy` shows
