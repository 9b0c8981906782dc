"""Which schemas compile, what a refusal says, and how masks travel."""

import asyncio
import json
import random

import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.protocol import KEPT_MASKS, MaskTable
from flodl_runtime.serving.text.codec import TextCodec
from flodl_runtime.serving.text.grammar import MAX_DEPTH, MAX_GRAMMAR, Grammar, json_rule

from .schemas import seeded_schema


@pytest.fixture(scope="module")
def codec(tiny):
    return TextCodec(tiny, 1024)


def compiled(codec, schema):
    grammar = Grammar.of_schema(codec, schema)
    asyncio.run(grammar.compile())
    return grammar


def accepts(codec, grammar, text):
    matcher = grammar.matcher()
    return matcher.consume_tokens(codec.encode(text)) and matcher.is_accepting()


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"type": "null"}}}}, "not is not"),
        ({"if": {}, "then": {}, "x-guidance": {"lenient": True}}, "if, then"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "string", "pattern": "(?=a)b"}, "pattern"),
        ({"patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
        ({"$ref": "#/$defs/absent"}, "$ref"),
        ({"$ref": "other.json"}, "$ref"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "const"),
        ({"type": "integer", "minimum": 2**64}, "minimum"),
        ({"type": "integer", "minimum": 5, "maximum": 3}, "minimum"),
        ({"type": "text"}, "type"),
        ({"minLength": "a"}, "minLength"),
        ({"$ref": "#"}, "no answer"),
        ([], "not a JSON object"),
        (nested(MAX_DEPTH + 1), "deep"),
        ({"enum": ["x" * MAX_GRAMMAR]}, "MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(codec, schema, named):
    with pytest.raises(Refusal, match="unsupported-schema") as caught:
        compiled(codec, schema)
    cause = caught.value.findings[0].cause
    assert caught.value.permanent and named in cause and "%json" not in cause and len(cause) < 400


def test_keywords_that_ask_for_nothing_are_let_through_and_a_property_may_be_named_like_one(codec):
    inner = {"type": "array", "uniqueItems": False, "description": "Long. " * MAX_GRAMMAR, "x-order": 1}
    properties = {"title": inner, "not": {"const": {"description": 1}}}
    grammar = compiled(codec, {"properties": properties, "required": ["title", "not"], "type": "object"})
    assert accepts(codec, grammar, '{"title": [], "not":{"description":1}}')
    assert not accepts(codec, grammar, '{"title": 1, "not":{"description":1}}')
    assert not accepts(codec, grammar, '{"title": [], "not":{}}')


def test_large_schemas_within_the_limits_compile(codec):
    assert accepts(codec, compiled(codec, nested(MAX_DEPTH)), "[[]]")
    assert accepts(codec, compiled(codec, {"enum": [f"city {at}" for at in range(10_000)]}), '"city 9999"')
    rules = [f'tool{at}: "tool{at}:" {json_rule(seeded_schema(at))}' for at in range(1000)]
    grammar = Grammar(codec, "\n".join([f"start: {' | '.join(f'tool{at}' for at in range(1000))}", *rules]))
    asyncio.run(grammar.compile())
    assert grammar.matcher().consume_tokens(codec.encode("tool999:{"))


def test_a_schema_that_would_take_all_memory_or_stack_is_refused_while_others_compile(codec):
    exploding = {"type": "array", "minItems": 10**9}
    links = {f"d{at}": {"items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(30_000)}
    chain = {"$ref": "#/$defs/d0", "$defs": {**links, "d30000": {}}}

    async def scenario():
        bad = [asyncio.create_task(Grammar.of_schema(codec, one).compile()) for one in (exploding, chain)]
        await Grammar.of_schema(codec, {"const": "meanwhile"}).compile()
        return await asyncio.gather(*bad, return_exceptions=True)

    assert [one.findings[0].code for one in asyncio.run(scenario())] == ["unsupported-schema"] * 2
    for at in range(8):
        assert accepts(codec, compiled(codec, {"const": at}), str(at))


def test_masks_arrive_as_they_were_and_one_that_recurs_takes_a_few_bytes():
    rng, sender, receiver = random.Random(0), MaskTable(), MaskTable()
    known = [None, *(bytes([at]) + bytes(150_000 // 8) for at in range(2 * KEPT_MASKS))]
    for mask in rng.choices(known, k=1000):
        for most in (300, 5):
            message = json.dumps(sender.pack(mask))
            assert len(message) < most and receiver.unpack(json.loads(message)) == mask


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (
            "date",
            "0001-01-01 2024-02-29 2000-02-29 2023-12-31",
            "0000-01-01 2023-02-29 1900-02-29 2023-04-31",
        ),
        ("time", "23:59:59Z", "23:59:60Z"),
        ("date-time", "2024-02-29T10:00:59.5+01:00", "0000-01-01T10:00:00Z 2024-01-01T10:00:60Z"),
    ],
)
def test_a_date_or_time_is_one_that_exists(codec, kind, right, wrong):
    grammar = compiled(codec, {"type": "string", "format": kind})
    texts = [*right.split(), *wrong.split()]
    assert [text for text in texts if accepts(codec, grammar, f'"{text}"')] == right.split()
