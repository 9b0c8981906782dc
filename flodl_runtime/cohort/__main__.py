"""python -m flodl_runtime.cohort CONFIG.json"""

from ..process import run_process
from .server import main

run_process("cohort", main)
