"""What the hosts of the workload `hello` run."""

import json
import sys
from pathlib import Path
from typing import Any


def read_settings() -> Any:
    return json.loads(Path(sys.argv[1]).read_bytes())
