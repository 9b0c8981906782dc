"""A schema, penalties and logprobs through real processes, while the stage that applies them is lost."""

import json

import jsonschema
import openai
import pytest

from .rig import API_KEY, Rig

pytestmark = pytest.mark.slow
WORDS = {"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 150, "maxItems": 150}
CONTEXT = 4096


def test_an_answer_and_its_logprobs_are_those_of_an_unbroken_run(tmp_path, tiny):
    with Rig(tmp_path, tiny, [0, 3, 6], standbys=[1], context=CONTEXT, speculation=False) as rig:
        rig.start().settled()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{rig.port}/v1", api_key=API_KEY, max_retries=0)

        def answer(fault=lambda: None):
            stream = client.chat.completions.create(
                model="test",
                messages=[{"role": "user", "content": "List some words."}],
                response_format={"type": "json_schema", "json_schema": {"name": "words", "schema": WORDS}},
                logprobs=True,
                top_logprobs=2,
                frequency_penalty=0.01,
                seed=1,
                stream=True,
                extra_body={"repetition_penalty": 1.1, "min_p": 0.01},
            )
            text, logprobs = "", []
            for at, chunk in enumerate(stream):
                if at == 5:
                    fault()
                choice = chunk.choices[0]
                text += choice.delta.content or ""
                logprobs += [one.logprob for one in choice.logprobs.content] if choice.logprobs else []
            return text, logprobs

        text, logprobs = answer()
        jsonschema.validate(json.loads(text), WORDS)
        assert len(logprobs) >= len(text)
        assert answer(rig.stages.pop(1).kill) == (text, pytest.approx(logprobs, abs=1e-4))
        assert rig.settled(failovers=1)["stages"][1]["steps"] > 0

        prompt = [3 + at % 256 for at in range(CONTEXT - 1)]
        [echo] = client.completions.create(
            model="test", prompt=prompt, max_tokens=0, echo=True, logprobs=20
        ).choices
        first, *others = echo.logprobs.token_logprobs
        assert first is None and len(others) == len(prompt) - 1 and max(others) < 0
