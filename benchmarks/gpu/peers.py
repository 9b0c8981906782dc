"""The same model at bf16 in transformers, and in vLLM."""

import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from tests.runtime.rig import free_ports, until

from .client import PREFILL, PROMPT, TEAM, Client


def in_transformers(folder: Path, device: torch.device, tokens: int) -> dict[str, float]:
    """`generate` in this process, with no server around it."""
    transformers.utils.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)

    def arrivals(requests: int, length: int, new: int) -> list[float]:
        """When the prompt went in, and each token came out, in the second of two runs."""
        prompts = torch.randint(model.config.vocab_size, (requests, length), device=device)
        times: list[float] = []
        streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        for _ in range(2):
            times.clear()
            model.generate(
                prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new, streamer=streamer
            )
        return times

    def decode(requests: int) -> float:
        _, first, *_, last = arrivals(requests, PROMPT, 1 + tokens)
        return requests * tokens / (last - first)

    began, answered = arrivals(1, PREFILL, 1)
    return {"decode": decode(1), "team": decode(TEAM), "prefill": PREFILL / (answered - began)}


def in_vllm(folder: Path, vocab: int, tokens: int) -> dict[str, float]:
    """Its own server with its defaults, asked as ours is."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "test"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:

        def listens() -> bool:
            assert server.poll() is None, "vLLM has ended"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            until(listens, 300)
            client = Client(port, "", vocab, tokens)
            return {"decode": client.decode(), "team": client.decode(TEAM), "prefill": client.prefill()}
        finally:
            server.terminate()
