"""Compiles what a Llama-3-8B launches, for the GPU that the arguments name. No card is needed."""

import functools
import json
import sys

import numpy as np
import torch
from triton.backends.compiler import GPUTarget

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import layer_prefix, layer_shapes
from flodl_runtime.stage.formats.packed import Packed
from flodl_runtime.stage.gpu import launch
from flodl_runtime.stage.gpu.llama import GpuStage
from flodl_runtime.stage.gpu.matrix import Matrix
from flodl_runtime.stage.layers import Span, StageWeights

# Its heads, in a narrower model: widths are no constants of the kernels.
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}


class Compiler:
    device, processors = torch.device("cpu"), 1

    def __init__(self, backend, arch, warp):
        self.target, self.shared = GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp)), {}
        self.is_amd = backend == "hip"
        self.compile = functools.cache(launch.compile_for)

    def __call__(self, kernel, grid, *arguments, warps=4, stages=3, **constants):
        kinds = tuple(map(launch.kind_of, kernel.arg_names, arguments))
        built = self.compile(self.target, kernel, kinds, warps, stages, **constants)
        assert built.kernel.startswith(b"\x7fELF")
        self.shared[built.name] = max(self.shared.get(built.name, 0), built.metadata.shared)


def main():
    compiler = Compiler(*sys.argv[1:])
    arch = parse_architecture(
        {"model_type": "llama", "num_hidden_layers": 3, "vocab_size": 256, "head_dim": 128, **SHAPE}
    )
    tensors = {
        layer_prefix(1) + name: torch.zeros(shape).bfloat16() for name, shape in layer_shapes(arch).items()
    }
    stage = GpuStage(StageWeights(arch, (1, 2), parse_precision("bf16"), tensors), compiler, torch.bfloat16)
    for rows in (1, 70):
        stage.run(torch.zeros(rows, arch.hidden), stage.new_cache(96), [Span(np.int32([0, 1, 2]), 0, rows)])
    for held in map(parse_precision, ("fp8", "int8", "mxfp4", "nvfp4")):
        codes, scales = (torch.zeros(64, count, dtype=torch.uint8) for count in held.row_layout(256))
        matrix = Matrix([Packed(held, (64, 256), codes, scales if held.block else None)], compiler)
        for rows in (1, 300):
            matrix(torch.zeros(rows, 256).bfloat16())
    print(json.dumps({"source": launch.__file__, "shared": compiler.shared}))


if __name__ == "__main__":
    main()
