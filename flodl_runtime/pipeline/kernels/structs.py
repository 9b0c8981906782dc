"""The C structs, field for field. A plain address keeps nothing alive: its owner must."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_float, c_int, c_long, c_void_p
from typing import Any


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "data bias table strays first_strays"),
        *_fields(c_int, "rows columns kind block_bytes bits mantissa scaled"),
        ("scale", c_float),
    )


class Shape(Structure):
    _fields_ = (
        *_fields(c_int, "hidden intermediate heads kv_heads head_dim cache_kind"),
        *_fields(c_float, "eps amplitude"),
        ("rates", c_void_p),
    )


class Span(Structure):
    _fields_ = (("cache", c_void_p), *_fields(c_int, "context position count"))


class Layer(Structure):
    _fields_ = (
        *_fields(Matrix, "query key value output gate up down"),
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
        *_fields(c_int, "layer_count span_count"),
        ("head", POINTER(Matrix)),
        ("norm", c_void_p),
    )
