"""The C structs, and loading the kernels that this CPU can run.

A `c_void_p` field holds no reference, so whoever sets one must keep its tensor alive.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pkgutil
import platform
import sys
from ctypes import POINTER, Structure, c_float, c_int, c_long, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.findings import Refusal, refuse

from .build import VARIANTS, Variant, compiled, compiler

SWITCH = "FLODL_KERNELS"
_CLOSE_ON_EXEC = 1


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "data bias table strays first_strays"),
        *_fields(c_int, "rows columns kind block_bytes bits mantissa scaled"),
        ("scale", c_float),
        ("blocks", c_void_p),
        ("stride", c_long),
        ("ahead", c_long * 2),
        ("span", c_int),
        *_fields(c_void_p, "grid order"),
    )


class Shape(Structure):
    _fields_ = (
        *_fields(c_int, "hidden intermediate heads kv_heads head_dim cache_kind"),
        *_fields(c_int, "experts per_token normalized"),
        *_fields(c_float, "eps amplitude attention residual"),
        ("rates", c_void_p),
    )


class Span(Structure):
    _fields_ = (("blocks", c_void_p), *_fields(c_int, "position count"))


class Layer(Structure):
    _fields_ = (
        *_fields(Matrix, "query key value output router"),
        ("mlps", POINTER(Matrix)),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
        ("window", c_int),
    )


class Team(Structure):
    _fields_ = (("counters", c_long * 17), ("threads", c_int))


class Job(Structure):
    _fields_ = (
        ("team", Team),
        ("shape", POINTER(Shape)),
        *_fields(c_void_p, "x out scratch"),
        ("count", c_int),
        ("layers", POINTER(Layer)),
        ("spans", POINTER(Span)),
        ("cache", c_void_p),
        *_fields(c_int, "layer_count span_count cache_blocks"),
        ("head", POINTER(Matrix)),
        ("norm", c_void_p),
    )


@dataclass(frozen=True)
class Library:
    name: str
    code: ctypes.CDLL


def runnable() -> list[Variant]:
    """The variants for this CPU, best first."""
    if sys.platform != "linux":
        return []
    words = set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    return [one for one in VARIANTS if one.machine == platform.machine() and words.issuperset(one.needs)]


def choose_library() -> Library | str:
    """The best kernels, or the reason why torch must do their work."""
    asked, variants = os.environ.get(SWITCH), {variant.name: variant for variant in runnable()}
    if asked == "torch":
        return f"{SWITCH}=torch"
    if asked and asked not in variants:
        cause = f"{SWITCH} is {asked[:40]}, which this CPU cannot run."
        fix = f"Unset it, or use one of {', '.join([*variants, 'torch'])}."
        raise refuse("kernels-unavailable", cause, fix, permanent=True)
    if not variants:
        return "the kernels need Linux with AVX2 or NEON"
    try:
        return _load(variants[asked or next(iter(variants))])
    except Refusal as refusal:
        return refusal.findings[0].cause.rstrip(".")
    except OSError as error:
        return f"the kernels cannot be loaded: {error}"


@functools.cache
def _load(variant: Variant) -> Library | str:
    """A host's zipapp holds the libraries. An installed package has the compiler instead."""
    image = None
    with contextlib.suppress(OSError):
        image = pkgutil.get_data(__name__, f"{variant.name}.so")
    if not image and not compiler():
        return "flodl-deploy was installed without ziglang, which builds the kernels"
    # It stays open, or its path would name the next library too. Not every Python has os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(variant.name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(image or compiled(variant))
    code = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    code.scratch_bytes.argtypes, code.scratch_bytes.restype = [ctypes.POINTER(Job)], ctypes.c_long
    for entry in (code.forward, code.head, code.project_rows):
        entry.argtypes, entry.restype = [ctypes.POINTER(Job), ctypes.c_int], None
    return Library(variant.name, code)
