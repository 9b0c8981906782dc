"""Programs as people write them for OpenAI, which know only OPENAI_BASE_URL and OPENAI_API_KEY.

The model may be as small as SmolLM2-135M, so they force its calls. As a script, this runs them all.
"""

import json
from typing import Literal

import openai
import pydantic
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

City = Literal["Paris", "Rome", "Oslo"]
QUESTION = "What is the weather in Paris?"
BRIEF = {"temperature": 0, "parallel_tool_calls": False}


class Place(pydantic.BaseModel):
    """Get the weather in a city."""

    city: City


class Report(pydantic.BaseModel):
    sky: Literal["sunny", "cloudy"]


def connect():
    client = openai.OpenAI(max_retries=0)
    return client, client.models.list().data[0].id


def parse():
    client, model = connect()
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = client.chat.completions.parse(
        model=model, messages=messages, response_format=Place, temperature=0
    )
    assert isinstance(answer.choices[0].message.parsed, Place)


def tool_loop():
    client, model = connect()
    messages = [{"role": "user", "content": QUESTION}]
    usual = {"model": model, "tools": [openai.pydantic_function_tool(Place, name="weather")], **BRIEF}
    with client.chat.completions.stream(messages=messages, tool_choice="required", **usual) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, len(deltas) > 2) == ("tool_calls", "weather", True)
    assert isinstance(call.function.parsed_arguments, Place)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is sunny."}]
    answer = client.chat.completions.create(messages=messages, tool_choice="none", max_tokens=8, **usual)
    assert answer.choices[0].message.content


def responses_stream():
    client, model = connect()
    items = [{"role": "user", "content": QUESTION}]
    tools = [
        {"type": "function", "name": "weather", "parameters": Place.model_json_schema(), "strict": False}
    ]
    tools[0]["parameters"]["additionalProperties"] = False
    usual = {"model": model, "tools": tools, "instructions": "Be brief.", **BRIEF}
    with client.responses.stream(
        input=items, tool_choice={"type": "function", "name": "weather"}, **usual
    ) as stream:
        written = "".join(one.delta for one in stream if one.type == "response.function_call_arguments.delta")
        [call] = stream.get_final_response().output
    assert (call.name, call.arguments) == ("weather", written)
    Place.model_validate(json.loads(written))

    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "It is sunny."}]
    with client.responses.stream(input=items, tool_choice="none", text_format=Report, **usual) as stream:
        written = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert (response.output_text, type(response.output_parsed)) == (written, Report)


def agent_loop():
    asked = []

    def weather(city: City) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "It is sunny."

    def settings(run):
        return {"tool_choice": ["weather" if run.run_step == 1 else "final_result"], **BRIEF}

    for kind in (OpenAIChatModel, OpenAIResponsesModel):
        agent = Agent(kind(connect()[1]), tools=[weather], output_type=Report, model_settings=settings)
        assert isinstance(agent.run_sync(QUESTION).output, Report)
    assert len(asked) == 2


PROGRAMS = [parse, tool_loop, responses_stream, agent_loop]

if __name__ == "__main__":
    for program in PROGRAMS:
        program()
        print(program.__name__)
