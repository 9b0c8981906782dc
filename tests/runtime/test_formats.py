"""The codecs against ml_dtypes, and against the rules of OCP MX, NVFP4 and Q8_0 written out in f64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.precision import E2M1, E4M3, E5M2, Element, parse_precision
from flodl_runtime.stage.formats.codec import E8M0_VALUES, encode, largest, pack_rows, scale_of_tensor, values
from flodl_runtime.stage.formats.packed import Packed

ORACLES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    Element(3, 4): ml_dtypes.float8_e3m4,
    Element(3, 2): ml_dtypes.float6_e3m2fn,
    Element(2, 3): ml_dtypes.float6_e2m3fn,
    E2M1: ml_dtypes.float4_e2m1fn,
}
ELEMENTS = [Element(exponent, mantissa) for exponent in range(1, 8) for mantissa in range(8 - exponent)]
PACKED = ["fp8", "mxfp8", "nvfp4", "int8", "int4", *(f"f{one.bits}{one.name}" for one in ELEMENTS)]
each_oracle = pytest.mark.parametrize("element", ORACLES, ids=lambda element: element.name)


def same_bits(ours, theirs):
    nan = np.isnan(theirs)
    return np.array_equal(np.isnan(ours), nan) and ours[~nan].tobytes() == theirs[~nan].tobytes()


def rounded(element, numbers):
    top = float(ml_dtypes.finfo(ORACLES[element]).max)
    return np.clip(numbers, -top, top).astype(np.float32).astype(ORACLES[element])


def matrix(seed, rows=16, columns=96, spread=30):
    """Rows of very different sizes, with outliers and one block of zeros."""
    random = np.random.default_rng(seed)
    numbers = random.standard_t(3, (rows, columns)) * 2.0 ** random.uniform(-spread, spread, (rows, 1))
    numbers[0, :32] = 0
    return numbers.astype(np.float32)


def packed_at_once(tensor, precision, device="cpu"):
    """The product packs a few rows at a time instead."""
    rows = tensor.float().contiguous().numpy()
    scale = scale_of_tensor(precision, float(abs(rows).max()))
    parts = (
        part if part is None else torch.from_numpy(part).to(device)
        for part in pack_rows(precision, rows, scale)
    )
    return Packed(precision, rows.shape, *parts, scale)


def pack(numbers, name):
    return packed_at_once(torch.from_numpy(numbers), parse_precision(name))


def codes_of(packed):
    """The layout, read as its description says and with none of the product's code."""
    bits = packed.format.element.bits
    groups = packed.codes.numpy().reshape(-1, 4 * bits).astype(int)
    codes, done = np.zeros((len(groups), 32), int), 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        for i in range(32):
            byte = groups[:, 4 * done + i % (4 * width)]
            codes[:, i] |= (byte >> width * (i // (4 * width)) & (1 << width) - 1) << done
        done += width
    return codes.astype(np.uint8).reshape(packed.shape[0], -1)


@each_oracle
def test_every_code_has_the_value_of_ml_dtypes(element):
    codes = np.arange(1 << element.bits, dtype=np.uint8)
    assert same_bits(values(element), codes.view(ORACLES[element]).astype(np.float32))


def test_every_mx_scale_has_the_value_of_ml_dtypes():
    scales = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)
    assert same_bits(E8M0_VALUES, scales.astype(np.float32))


@each_oracle
def test_rounding_is_that_of_ml_dtypes_at_and_beside_every_boundary(element):
    coarse = np.arange(1 << 17, dtype=np.uint32) << 15  # these include every value and every tie
    noise = np.random.default_rng(0).integers(1 << 15, size=len(coarse), dtype=np.uint32)
    numbers = np.concatenate([coarse - 1, coarse, coarse + 1, coarse | noise]).view(np.float32)
    numbers = numbers[~np.isnan(numbers)]
    assert np.array_equal(encode(element, numbers), rounded(element, numbers).view(np.uint8))


@pytest.mark.parametrize("element", ELEMENTS, ids=lambda element: element.name)
def test_any_split_rounds_to_the_nearest_with_ties_to_even_and_saturates(element):
    grid = values(element)[: 1 << element.bits - 1]
    grid = grid[np.isfinite(grid)]
    lower, halves = np.arange(len(grid) - 1), (grid[:-1] + grid[1:]) / 2
    numbers = np.concatenate([grid, np.nextafter(halves, 0), halves, np.nextafter(halves, np.inf)])
    expected = np.concatenate([np.arange(len(grid)), lower, lower + lower % 2, lower + 1])

    assert np.array_equal(encode(element, numbers), expected)
    assert np.array_equal(encode(element, -numbers), expected + (1 << element.bits - 1))
    assert encode(element, np.float32([3e38, np.inf, np.nan])).tolist() == [len(grid) - 1] * 2 + [0]


def test_a_split_that_ml_dtypes_lacks_is_all_finite():
    assert values(Element(3, 0))[:8].tolist() == [0, 0.25, 0.5, 1, 2, 4, 8, 16]
    assert [largest(Element(*split)) for split in [(1, 0), (2, 5), (6, 1)]] == [2, 7.875, 1.5 * 2**32]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "f6e2m3", "f6e3m2"])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32), spread=st.sampled_from([3, 115]))
def test_mx_follows_the_ocp_rule(name, seed, spread):
    numbers, element = matrix(seed, spread=spread), parse_precision(name).element
    numbers[1] = np.ldexp(np.random.default_rng(seed).normal(size=96), -128)  # below the least scale
    blocks = numbers.reshape(-1, 32).astype(np.float64)
    with np.errstate(divide="ignore"):
        exponents = np.floor(np.log2(abs(blocks).max(1))) - (ml_dtypes.finfo(ORACLES[element]).maxexp - 1)
    scales = 2.0 ** exponents.clip(-127, 127)[:, None]
    expected = rounded(element, blocks / scales)

    packed = pack(numbers, name)

    assert packed.scales.numpy().tobytes() == scales.astype(ml_dtypes.float8_e8m0fnu).tobytes()
    assert codes_of(packed).tobytes() == expected.tobytes()
    assert np.array_equal(packed.widen().numpy().reshape(-1, 32), (expected * scales).astype(np.float32))


def test_nvfp4_has_a_scale_for_16_elements_under_one_for_the_tensor():
    numbers = matrix(1, spread=3)
    blocks, tensor = numbers.reshape(-1, 16), abs(numbers).max() / np.float32(448 * 6)
    scales = rounded(E4M3, abs(blocks).max(1, keepdims=True) / 6 / tensor)
    steps = scales.astype(np.float32) * tensor
    expected = rounded(E2M1, blocks / np.where(steps, steps, 1))

    packed = pack(numbers, "nvfp4")

    assert (packed.tensor_scale, packed.scales.numpy().tobytes()) == (tensor, scales.tobytes())
    assert codes_of(packed).tobytes() == expected.tobytes()
    assert np.array_equal(packed.widen().numpy().reshape(-1, 16), expected.astype(np.float32) * steps)


@pytest.mark.parametrize(("name", "element"), [("fp8", E4M3), ("fp8e5m2", E5M2), ("f8e3m4", Element(3, 4))])
def test_fp8_has_one_scale_that_takes_the_largest_weight_to_the_largest_code(name, element):
    numbers = matrix(2, spread=3)
    scale = abs(numbers).max() / np.float32(ml_dtypes.finfo(ORACLES[element]).max)

    packed = pack(numbers, name)

    assert (packed.scales, packed.tensor_scale) == (None, scale)
    assert packed.codes.numpy().tobytes() == rounded(element, numbers / scale).tobytes()


def test_int8_has_an_f16_scale_for_32_elements():
    numbers = matrix(3, spread=3)[1:]
    blocks = numbers.reshape(-1, 32)
    scales = (abs(blocks).max(1, keepdims=True) / 127).astype(np.float16)

    packed = pack(numbers, "q8_0")

    assert packed.scales.numpy().tobytes() == scales.tobytes()
    assert packed.codes.numpy().tobytes() == np.rint(blocks / scales).astype(np.int8).tobytes()


def test_int4_is_twos_complement_under_a_signed_scale_and_no_block_is_worse_than_q4_0():
    numbers = matrix(4, rows=200, spread=3)[1:]
    blocks = numbers.reshape(-1, 32).astype(np.float64)
    steps = (np.take_along_axis(blocks, abs(blocks).argmax(1, keepdims=True), 1) / -8).astype(np.float16)
    q4_0 = ((np.rint(blocks / steps).clip(-8, 7) * steps - blocks) ** 2).sum(1)

    packed = pack(numbers, "int4")

    scales, codes = packed.scales.numpy().reshape(-1, 1), codes_of(packed).view(ml_dtypes.int4).astype(int)
    codes, wide = codes.reshape(-1, 32), packed.widen().numpy().reshape(-1, 32)
    assert scales.dtype == np.float16 and (scales * steps > 0).all()
    assert np.array_equal(codes, np.rint(numbers.reshape(-1, 32) / scales).clip(-8, 7))
    assert np.array_equal(wide, codes * scales)
    errors = ((wide - blocks) ** 2).sum(1)
    assert (errors <= 1.002 * q4_0).all()  # a scale is rounded to f16
    assert errors.sum() < 0.95 * q4_0.sum()


@pytest.mark.parametrize("name", PACKED)
@settings(max_examples=5, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32), columns=st.integers(1, 100), spread=st.sampled_from([0, 115]))
def test_any_matrix_takes_its_stated_bytes_and_any_rows_widen_alone(name, seed, columns, spread):
    numbers, precision = matrix(seed, 5, columns, spread), parse_precision(name)

    packed = pack(numbers, name)

    wide, codes = packed.widen(), codes_of(packed)
    assert packed.nbytes == precision.tensor_bytes(numbers.shape) == 5 * codes.shape[1] * precision.bits / 8
    assert wide.isfinite().all()
    assert (wide.numpy().astype(np.float64) * numbers >= 0).all()
    assert not codes[:, columns:].any()
    assert packed.widen([4, 1]).equal(wide[[4, 1]])
    assert packed.widen(slice(2, 4)).equal(wide[2:4])
    if precision.scale in (None, "e8m0"):
        steps = packed.tensor_scale
        if precision.block:
            steps = E8M0_VALUES[packed.scales.numpy()].repeat(32, 1)
        assert np.array_equal(wide, (values(precision.element)[codes] * np.float32(steps))[:, :columns])


def test_the_widths_are_the_published_ones():
    widths = {"f32": 32, "mixed": 16, "f8": 8, "mxfp8": 8.25, "q8_0": 8.5, "mxfp4": 4.25, "nvfp4": 4.5}
    widths |= {"int4": 4.5, "f7e3m3": 7, "f6e3m2": 6.25, "f2e1m0": 2.25}
    assert {name: parse_precision(name).bits for name in widths} == widths


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("f64", "more than f32"),
        ("f4e3m1", "take 5 bits, not 4"),
        ("f9e4m4", "over 8 bits"),
        ("f4e0m3", "no exponent"),
        ("fp16", "unknown"),
        ("f8e4m3\n", "unknown"),
        ("f" + "9" * 9999 + "e4m3", "unknown"),
    ],
    ids=lambda text: text[:8],
)
def test_an_impossible_precision_is_refused_with_the_reason(name, why):
    with pytest.raises(Refusal, match=why):
        parse_precision(name)
