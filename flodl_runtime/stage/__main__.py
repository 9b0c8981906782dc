"""python -m flodl_runtime.stage CONFIG.json"""

from ..process import run_process
from .node import main

run_process("stage", main)
