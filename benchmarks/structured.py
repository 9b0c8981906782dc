"""Seeded JSON schemas: every answer must be valid, and take under 10% longer than a free one of its length.

    .venv/bin/python -m benchmarks.structured [--schemas N] [--stages N] [--model NAME] [--precision NAME]

Each schema is new to the server, so its time includes compiling it. Drafts are off, as the two texts would
not gain alike from them. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
import time

import jsonschema
import openai

from tests.runtime.rig import API_KEY, Rig
from tests.runtime.schemas import seeded_schema

from .draft import download

TARGET = 1.10


def timed(client: openai.OpenAI, seed: int, **options: object) -> tuple[float, int, str]:
    """An answer's seconds, its number of tokens and its text."""
    messages = [{"role": "user", "content": "Describe a shop, in JSON."}]
    began = time.perf_counter()
    answer = client.chat.completions.create(model="test", messages=messages, seed=seed, **options)
    return time.perf_counter() - began, answer.usage.completion_tokens, answer.choices[0].message.content


def is_valid(text: str, schema: dict[str, object]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        print(f"Invalid: {text}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemas", type=int, default=200)
    parser.add_argument("--stages", type=int, default=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    options = parser.parse_args()
    model, config = download(options.model)
    cuts = [int(str(config["num_hidden_layers"])) * at // options.stages for at in range(options.stages + 1)]
    with tempfile.TemporaryDirectory() as scratch, Rig(scratch, model, cuts, speculation=False) as rig:
        rig.start(precision=options.precision)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{rig.port}/v1", api_key=API_KEY)
        timed(client, 0, max_tokens=8, response_format={"type": "json_object"})  # reads the vocabulary
        valid, tokens, bound, free = 0, 0, 0.0, 0.0
        for seed in range(options.schemas):
            schema = seeded_schema(seed)
            wanted = {"type": "json_schema", "json_schema": {"name": "shop", "schema": schema}}
            seconds, count, text = timed(client, seed, response_format=wanted)
            valid, tokens, bound = valid + is_valid(text, schema), tokens + count, bound + seconds
            free += timed(client, seed, max_tokens=count, extra_body={"ignore_eos": True})[0]
    print(f"{valid} of {options.schemas} answers are valid. They have {tokens} tokens.")
    print(f"Schemas {tokens / bound:.1f} tokens/s, free {tokens / free:.1f}: {bound / free:.3f} as long")
    sys.exit(valid < options.schemas or bound > TARGET * free)


if __name__ == "__main__":
    main()
