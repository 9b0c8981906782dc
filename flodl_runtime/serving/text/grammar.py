"""JSON schemas and Lark grammars that an answer must follow, compiled by llguidance.

Making a `Grammar` is quick, and belongs to parsing a request. Compiling it may not be, so the request handler
awaits that afterwards, while other requests are parsed.
"""

from __future__ import annotations

import asyncio
import functools
import json
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ...protocol import printable
from .codec import TextCodec
from .grammar_trial import LIMITS, Trial

MAX_GRAMMAR = 2 << 20  # characters
MAX_DEPTH = 40  # schemas within schemas
_EXACT = 2**53  # llguidance reads a schema's numbers as doubles
# At most one space after a comma or a colon, and none elsewhere, so that no answer is endless white space.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NOTES = frozenset({"title", "description", "examples", "default", "$comment", "x-guidance"})
_HOLD_ONE = frozenset({"items", "additionalItems", "additionalProperties"})
_HOLD_LIST = frozenset({"items", "prefixItems", "anyOf", "oneOf", "allOf"})
_HOLD_MAP = frozenset({"properties", "patternProperties", "$defs", "definitions"})
# llguidance allows the year 0, 29 February of any year and a 60th second, which clients cannot parse.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = (
    f"({_YEAR}-(02-([01][0-9]|2[0-8])|(0[13-9]|1[0-2])-[0-9]{{2}})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_CALENDAR = {"date": f"^{_DAY}$", "time": f"^{_TIME}", "date-time": f"^{_DAY}[Tt]{_TIME}"}
# The keyword that a message of llguidance is about, where that does not spell it.
_KEYWORDS = (
    ("patternProperty", "patternProperties"),
    ("min/maxProperties", "minProperties or maxProperties"),
    ("range", "minimum or maximum"),
    ("regex", "pattern"),
    ("Pointer |Resource |Anchor |circular", "$ref"),
)

_threads = ThreadPoolExecutor(4, "grammar")  # several, so that one slow grammar keeps no other waiting
_trial = Trial()
_compilers: weakref.WeakKeyDictionary[TextCodec, Compiler | str] = weakref.WeakKeyDictionary()


def unsupported(why: str) -> Refusal:
    fix = "Leave that part out, or make the schema simpler."
    return refuse("unsupported-schema", f"The schema cannot be enforced: {why}.", fix, permanent=True)


def json_rule(schema: Any) -> str:
    """The body of a Lark rule for JSON that fits a schema, as in f"arguments: {json_rule(schema)}"."""
    plain = _stripped(schema, 0)
    if plain is not True and not isinstance(plain, dict):
        raise unsupported("it is not a JSON object")
    whole = {**({} if plain is True else plain), "x-guidance": _OPTIONS}
    return f"%json {json.dumps(whole, separators=(',', ':'))}"


def _stripped(schema: Any, depth: int) -> Any:
    """A schema without the keywords that ask for nothing. Refuses what llguidance would get wrong."""
    if not isinstance(schema, dict):
        return schema
    if depth > MAX_DEPTH:
        raise unsupported(f"it nests over {MAX_DEPTH} schemas deep")
    kept = {}
    for key, value in schema.items():
        if key in _NOTES or (key == "uniqueItems" and value is False):
            continue
        if key in _HOLD_LIST and isinstance(value, list):
            value = [_stripped(one, depth + 1) for one in value]
        elif key in _HOLD_MAP and isinstance(value, dict):
            value = {name: _stripped(one, depth + 1) for name, one in value.items()}
        elif key in _HOLD_ONE:
            value = _stripped(value, depth + 1)
        elif key in ("const", "enum") and _has_inexact(value):
            raise unsupported(f"{key} has an integer beyond 2^53")
        elif type(value) in (int, float):
            _check_bound(key, value, schema.get("required"))
        kept[key] = value
    if (pattern := _CALENDAR.get(str(kept.get("format")))) and isinstance(kept.get("allOf", []), list):
        kept["allOf"] = [*kept.get("allOf", []), {"pattern": pattern}]
    return kept


def _has_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact, value.values() if isinstance(value, dict) else value))
    return type(value) is int and abs(value) > _EXACT


def _check_bound(key: str, value: float, required: Any) -> None:
    if key in ("minimum", "exclusiveMinimum") and value >= _EXACT:
        raise unsupported(f"{key} is beyond 2^53")
    if key in ("maximum", "exclusiveMaximum") and value <= -_EXACT:
        raise unsupported(f"{key} is beyond -2^53")
    if key == "minProperties" and value > max(1, len(required) if isinstance(required, list) else 0):
        raise unsupported("minProperties is above 1 and the required properties, and a name could repeat")


class Grammar:
    """What an answer may say, for one model. It ends with one of `ends`, once it is complete."""

    def __init__(self, codec: TextCodec, lark: str) -> None:
        """`lark` is in llguidance's dialect, with special tokens as <[ID]> and JSON from `json_rule`."""
        if len(lark) > MAX_GRAMMAR:
            raise unsupported(f"it has over {MAX_GRAMMAR >> 20} MiB, descriptions aside")
        if isinstance(compiler := compiler_for(codec), str):
            raise unsupported(compiler)
        self.ends, self.compiler = codec.stop_tokens(chat=True), compiler
        self._lark = lark
        self._start: LLMatcher | None = None

    @classmethod
    def of_schema(cls, codec: TextCodec, schema: Any) -> Grammar:
        """For an answer that is one JSON value. `json_object` is the schema {"type": "object"}."""
        return cls(codec, f"start: {json_rule(schema)}")

    async def compile(self) -> None:
        """Refuses a grammar that cannot be enforced, naming the keyword. A second call costs nothing."""
        if self._start is not None:
            return
        try:
            result = await asyncio.shield(asyncio.wrap_future(self.compiler.submit(self._lark)))
        except OSError:
            self.compiler.submit.cache_clear()  # no process could be started, whatever the grammar
            raise
        if isinstance(result, str):
            raise unsupported(result)
        self._start = result

    def matcher(self) -> LLMatcher:
        """A new one at the start of the compiled grammar."""
        assert self._start is not None
        return self._start.deep_copy()


class Compiler:
    """Compiles grammars for one tokenizer in threads, and keeps the latest."""

    def __init__(self, tokenizer: Any, ends: frozenset[int]) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or not ends:
            raise ValueError("it has no tokenizer.json" if ends else "no token ends an answer")
        # Each call holds the GIL, so two shorter ones leave the event loop a turn for its pings.
        unsliced = LLTokenizer(backend.to_str(), eos_token=min(ends), slices=[])
        vocabulary = self.vocabulary = unsliced.with_slices(LLTokenizer.general_slices())
        self.submit = functools.lru_cache(32)(lambda lark: _threads.submit(_compile, vocabulary, lark))

    @functools.cached_property
    def digits(self) -> bytes:
        """The mask of the tokens that start with a digit."""
        return LLMatcher(self.vocabulary, "start: /[0-9](?s:.*)/").compute_bitmask()


def compiler_for(codec: TextCodec) -> Compiler | str:
    """The model's compiler, or why it has none. The first call stops all threads for a second or two."""
    if codec not in _compilers:
        try:
            _compilers[codec] = Compiler(codec.tokenizer, codec.stop_tokens(chat=True))
        except BaseException as why:  # a panic in llguidance is no Exception, and plain text is still served
            _compilers[codec] = f"this model's tokenizer does not allow it: {printable(why)}"
    return _compilers[codec]


def _compile(vocabulary: LLTokenizer, lark: str) -> LLMatcher | str:
    """A matcher at the grammar's start, or why there is none."""
    if error := _trial.run(lark):
        return explained(error)
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return explained(matcher.get_error()) if matcher.is_error() else matcher


def explained(error: str) -> str:
    """One line from a message of llguidance, without the grammar that it quotes."""
    message = re.split(r"\n\s*\d+ \| |\n<", error)[0].rpartition("failed to compile JSON schema: ")[2]
    message = " ".join(message.partition(" Enable ")[0].split()).rstrip(".")
    if message.startswith("Unimplemented keys: "):
        return printable(", ".join(re.findall(r'"(.+?)"', message)), 200) + " is not supported"
    if message.startswith("NoExtension"):
        return "no answer can be completed under it"
    if re.search("row has|Too many items|too many (states|expressions)|fuel", message):
        return "it leaves too many possibilities open at once"
    keyword = next((f"{keyword}: " for sign, keyword in _KEYWORDS if re.search(sign, message)), "")
    return keyword + printable(message, 300)
