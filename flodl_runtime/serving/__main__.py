"""python -m flodl_runtime.serving CONFIG.json"""

import os
import sys

from ..process import run_process
from .server import main

# transformers imports torch wherever it finds it, which would triple this process's memory.
sys.modules["torch"] = None  # type: ignore[assignment]
os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1")  # the cores are the stages'
# While a thread parses a request, the event loop waits this long for the GIL after each system call.
sys.setswitchinterval(0.0002)

run_process("controller", main)
