"""Seeded JSON schemas of the kinds that applications send. Every answer to one has a bounded length."""

import random

NAMES = ["name", "city", "age", "tags", "price", "id", "kind", "notes", "größe", 'a "b"', "items", "title"]


def _scalar(rng):
    low = rng.randint(-500, 500)
    return rng.choice(
        [
            {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 24)},
            {"type": "string", "pattern": rng.choice(["^[A-Z]{2}-[0-9]{3}$", "^(ab|c){1,4}$"])},
            {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])},
            {"type": "integer"},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 1000)},
            {"type": "integer", "minimum": 0, "maximum": 1000, "multipleOf": rng.choice([2, 5, 7])},
            {"type": "number"},
            {"type": "number", "minimum": low / 4, "maximum": low / 4 + rng.randint(1, 50)},
            {"type": ["boolean", "null"]},
            {"enum": rng.sample([*NAMES, 1, 2.5, None], 3)},
            {"const": rng.choice(NAMES), "description": "It is always the same."},
        ]
    )


def _object(rng, depth):
    properties = {name: _value(rng, depth + 1) for name in rng.sample(NAMES, rng.randint(1, 4))}
    required = [name for name in properties if rng.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _value(rng, depth):
    kind = rng.choice(["scalar"] * 5 + ["object", "array", "anyOf", "$ref"]) if depth < 3 else "scalar"
    if kind == "array":
        return {
            "type": "array",
            "items": _value(rng, depth + 1),
            "minItems": rng.randint(0, 1),
            "maxItems": 3,
        }
    if kind == "anyOf":
        return {"anyOf": [_value(rng, depth + 1), _scalar(rng)]}
    if kind == "$ref":
        return {"$ref": "#/$defs/shared"}
    return _object(rng, depth) if kind == "object" else _scalar(rng)


def seeded_schema(seed):
    rng = random.Random(seed)
    return {**_object(rng, 0), "$defs": {"shared": _scalar(rng)}}
