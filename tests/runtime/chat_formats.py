"""Small chat templates that write calls as families of models do, on the tiny models' tokenizer."""

import json
import re
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from .tiny import write_tokenizer

TEMPLATE = """\
{% if tools %}<|start|>tools
{{ tools | tojson }}<|end|>
{% endif %}
{% for message in messages %}<|start|>{{ message.role }}
{{ message.content }}{% if message.tool_calls %}OPENING{% for one in message.tool_calls %}\
{% set call = one.function %}CALL{% if not loop.last %}SEPARATOR{% endif %}{% endfor %}\
CLOSING{% endif %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistantPROMPT{% endif %}"""
OBJECT = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'
ARGUMENTS = "{{ call.arguments | tojson }}"
THINKS = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}<think>\n{% endif %}"


def each_argument(text):
    return "{% for key, value in call.arguments | items %}" + text + "{% endfor %}"


def deepseek(text):
    return re.sub(r"<(tool\w+)>", lambda found: f"<\uff5c{found[1].replace('_', chr(0x2581))}\uff5c>", text)


class Family(NamedTuple):
    """`written` is how such a model calls weather(city="Oslo", days=2), and `tokens` are its special ones."""

    written: str
    call: str
    tokens: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    prompt: str = "\n"


JSON = '{"city": "Oslo", "days": 2}'
FAMILIES = {
    "hermes": Family(
        f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>',
        f"<tool_call>\n{OBJECT}\n</tool_call>",
    ),
    "granite": Family(
        f'<|tool_call|>[{{"arguments": {JSON}, "name": "weather"}}]',
        OBJECT,
        "<|tool_call|>",
        *("<|tool_call|>[", ", ", "]"),
    ),
    "nemotron": Family(
        f'<TOOLCALL>[{{"name": "weather", "arguments": {JSON}}}]</TOOLCALL>',
        OBJECT,
        "",
        *("<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    ),
    "llama": Family(
        f'{{"type": "function", "name": "weather", "parameters": {JSON}}}',
        "{{ raise_exception('One call at a time') if not loop.first }}"
        + OBJECT.replace('"arguments', '"parameters'),
        "<|python_tag|>",
    ),
    "old-mistral": Family(
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {JSON}, "id": "abcdefghi"}}]',
        "{{ raise_exception('An id has 9 characters') if one.id | length != 9 }}" + OBJECT,
        "[TOOL_CALLS]",
        *("[TOOL_CALLS][", ", ", "]"),
    ),
    "mistral": Family(
        f"[TOOL_CALLS]weather[ARGS]{JSON}",
        "[TOOL_CALLS]{{ call.name }}[ARGS]" + ARGUMENTS,
        "[TOOL_CALLS] [ARGS]",
    ),
    "harmony": Family(
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        "{% if loop.first %} to=functions.{{ call.name }}<|channel|>commentary<|message|>"
        + ARGUMENTS
        + "{% endif %}",
        "<|channel|> <|message|> <|constrain|> <|call|> <|return|>",
        prompt="",
    ),
    "deepseek-r1": Family(
        deepseek(
            f"<tool_calls_begin><tool_call_begin>function<tool_sep>weather\n```json\n{JSON}\n```"
            "<tool_call_end><tool_calls_end>"
        ),
        deepseek("<tool_call_begin>function<tool_sep>{{ call.name + '\n```json\n' + call.arguments }}\n```"),
        deepseek("<tool_calls_begin> <tool_call_begin> <tool_sep> <tool_call_end> <tool_calls_end>"),
    ),
    "deepseek-v3.1": Family(
        deepseek(
            f"<tool_calls_begin><tool_call_begin>weather<tool_sep>{JSON}<tool_call_end><tool_calls_end>"
        ),
        deepseek("<tool_call_begin>{{ call.name }}<tool_sep>") + ARGUMENTS,
    ),
    "kimi": Family(
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_calls_section_end|>",
        "<|tool_call_begin|>{{ one.id }}<|tool_call_argument_begin|>" + ARGUMENTS,
        "<|tool_calls_section_begin|> <|tool_call_argument_begin|>",
    ),
    "qwen3-coder": Family(
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
        "<tool_call>\n<function={{ call.name }}>"
        + each_argument("<parameter={{ key }}>{{ value }}</parameter>"),
        "<tool_call> </tool_call>",
    ),
    "glm": Family(
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>",
        "<tool_call>{{ call.name }}" + each_argument("<arg_key>{{ key }}</arg_key><arg_value>{{ value }}"),
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gemma4": Family(
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
        "<|tool_call>call:{{ call.name }}" + each_argument("{{ key }}:{{ value }}"),
        '<|tool_call> <tool_call|> <|"|>',
    ),
    "lfm2.5": Family(
        "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|>",
        "<|tool_call_start|>[{{ call.name }}(" + each_argument("{{ key }}='{{ value }}'") + ")]",
        "<|tool_call_start|> <|tool_call_end|>",
    ),
}
QWEN3 = FAMILIES["hermes"]._replace(tokens="<tool_call> </tool_call> <think> </think>", prompt="\n" + THINKS)


def write_chat_files(folder, family, **settings):
    """A tokenizer with the family's tokens and template, and a config.json if the folder has none."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in family.tokens.split()])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = re.sub(
        "OPENING|CALL|SEPARATOR|CLOSING|PROMPT", lambda found: getattr(family, found[0].lower()), TEMPLATE
    )
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "chat_template": template, **settings}))
    if "<|channel|>" in family.tokens:  # there <|end|> ends a message, and not the answer
        path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token": "<|return|>"}))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"vocab_size": tokenizer.get_vocab_size()}))
    return folder
