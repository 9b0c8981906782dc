"""python -m flodl_runtime.pipeline CONFIG.json"""

from ..process import run_process
from .node import main

run_process("pipeline", main)
