"""python -m flodl_runtime.training CONFIG.json"""

from ..process import run_process
from .server import main

run_process("controller", main)
