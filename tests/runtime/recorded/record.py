"""Records matrices as AutoAWQ and AutoGPTQ pack them, with a digest of what each reads back.

Neither is kept up any more, so this loads single files of their unpacked wheels:

    pip download --no-deps autoawq==0.2.7.post3 auto-gptq==0.7.1 && unzip -q '*.whl' -d wheels
    python tests/runtime/recorded/record.py wheels
"""

import hashlib
import runpy
import sys
import types
from pathlib import Path

import torch
import transformers.pytorch_utils  # noqa: F401 - AutoGPTQ assumes it
from safetensors.torch import save_file

SHAPES = ((128, 64), (64, 128))
GPTQ = {  # bits, group size, symmetric, act-order
    "gptq": (4, 64, True, False),
    "gptq-act-order": (4, 32, False, True),
    "gptq-2": (2, 16, False, False),
    "gptq-3": (3, 32, False, True),
    "gptq-8": (8, -1, False, False),
}


def digest(weights):
    return hashlib.sha256((weights.half() + 0).contiguous().numpy().tobytes()).hexdigest()


def quantizable(shape, bits, group, symmetric, act_order):
    """A layer whose weights lie on a random grid, and that grid's scales, zeros and groups."""
    (rows, columns), top = shape, 1 << bits
    size = group if group > 0 else columns
    groups = (torch.randperm(columns) if act_order else torch.arange(columns)).int() // size
    scales = ((1 + torch.rand(rows, columns // size)) * 2 / top / columns**0.5).half().float()
    zeros = torch.full_like(scales, top // 2) if symmetric else torch.randint_like(scales, 1, top)
    layer = torch.nn.Linear(columns, rows, bias=False)
    layer.weight.data = (torch.randint(top, shape) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros, groups


def main(wheels):
    torch.manual_seed(0)
    for name in ("awq", "awq.utils"):  # without their __init__
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(wheels.joinpath(*name.split(".")))]
    awq = runpy.run_path(str(wheels / "awq/modules/linear/gemm.py"))
    gptq = runpy.run_path(str(wheels / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py"))
    tensors, digests = {}, {}
    for case in ("awq", *GPTQ):
        for rows, columns in SHAPES:
            bits, group, *rest = GPTQ.get(case, (4, 32, False, False))
            layer, scales, zeros, groups = quantizable((rows, columns), bits, group, *rest)
            if case == "awq":
                packed = awq["WQLinear_GEMM"].from_linear(layer, 4, group, False, scales.T, zeros.T)
                back = awq["dequantize_gemm"](packed.qweight, packed.qzeros, packed.scales, 4, group)
            else:
                packed = gptq["QuantLinear"](bits, group, columns, rows, False)
                packed.pack(layer, scales, zeros, groups)
                back = packed(torch.eye(columns))
            digests[f"{case}.{rows}"] = digest(back.T)
            for part, one in packed.state_dict().items():
                tensors[f"{case}.{rows}.{part}"] = (one.half() if part == "scales" else one).contiguous()
    save_file(tensors, Path(__file__).with_name("matrices.safetensors"), digests)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
