"""`generate` and `chat`: ask the model."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.client import Client
from flodl_modules.module_utils.base.findings import Refusal

from ..common import EnvOption, FileOption, JsonOption, note, print_json
from ..controller import controller_client, load_deployed

MaxTokens = Annotated[int, typer.Option("--max-tokens", min=1, help="The most new tokens in an answer.")]
Temperature = Annotated[
    float, typer.Option("--temperature", min=0, help="0 always takes the likeliest token.")
]
TopP = Annotated[
    float, typer.Option("--top-p", min=0, max=1, help="Sample from this much of the probability.")
]
TopK = Annotated[int, typer.Option("--top-k", min=0, help="Sample from this many tokens; 0 is all.")]
Seed = Annotated[int | None, typer.Option("--seed", min=0, help="Makes sampling repeatable.")]
Model = Annotated[
    str | None, typer.Option("--model", help="One of the served names. Default: the first that writes.")
]
System = Annotated[str | None, typer.Option("--system", help="A system message to start with.")]


def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask; - reads it from standard input.")],
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    model: Model = None,
    system: System = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    top_k: TopK = 0,
    seed: Seed = None,
) -> None:
    """Ask the model once."""
    if raw and system:
        raise typer.BadParameter("--system needs the chat template, which --raw leaves out.")
    text = sys.stdin.read() if prompt == "-" else prompt
    question = (
        {"prompt": text} if raw else {"messages": [*_opening(system), {"role": "user", "content": text}]}
    )
    sampling = _sampling(max_tokens, temperature, top_p, top_k, seed)
    with controller_client(load_deployed(file, env), asks=True) as client:
        _answer(client, json_output, model=model, **question, **sampling)


def chat(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    model: Model = None,
    system: System = None,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = 0.7,
    top_p: TopP = 0.9,
    top_k: TopK = 0,
    seed: Seed = None,
) -> None:
    """Talk with the model, a line at a time. /reset forgets the conversation; Ctrl-D or /exit ends it."""
    sampling = _sampling(max_tokens, temperature, top_p, top_k, seed)
    history = _opening(system)
    cluster = load_deployed(file, env)
    with contextlib.ExitStack() as held:
        client = held.enter_context(controller_client(cluster, asks=True))
        state = client.state()
        writers = (one["names"][0] for one in state.get("pipelines", ()) if one["task"] == "generate")
        name = model or next(writers, state["model"]["name"])
        note(f"Chatting with {name}. Ctrl-C stops an answer, /reset forgets the conversation, Ctrl-D leaves.")
        while (line := _read_line()) not in (None, "/exit", "/quit"):
            if line == "/reset":
                history = _opening(system)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    if cluster.controller and cluster.controller.standby:  # either may have gone meanwhile
                        held.close()
                        client = held.enter_context(controller_client(cluster, asks=True))
                    answer = _answer(client, json_output, model=model, messages=asked, **sampling)
                    history = [*asked, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    note("(stopped)")
                except Refusal as refusal:
                    if not sys.stdin.isatty():
                        raise
                    note(f"error: {refusal}")


def _sampling(limit: int, temperature: float, top_p: float, top_k: int, seed: int | None) -> dict[str, Any]:
    return {"max_tokens": limit, "temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _read_line() -> str | None:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        return None


def _answer(client: Client, json_output: bool, **request: Any) -> str:
    """Print the answer as it comes, and return it. The model's reasoning goes to standard error."""
    printed, is_thinking = "", False
    try:
        with contextlib.closing(client.generate(**request)) as events:
            for event in events:
                if json_output:
                    continue
                if "reasoning" in event and not event.get("done"):
                    typer.secho(event["reasoning"], nl=False, err=True, dim=True)
                    is_thinking = True
                piece = event["text"][len(printed) :] if event.get("done") else event["text"]
                if piece and is_thinking:
                    note("\n")
                    is_thinking = False
                print(piece, end="", flush=True)
                printed += piece
    finally:
        if is_thinking:
            note("")
        if printed:
            print(flush=True)
    if json_output:
        print_json({key: value for key, value in event.items() if key != "done"})
    elif event["finish_reason"] == "length":
        note(f"(cut off after {len(event['token_ids'])} tokens; see --max-tokens)")
    return str(event["text"])
