"""Times streamed completions of an OpenAI server on loopback. Each prompt is new, so no cache helps."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

PROMPT, PREFILL, TEAM = 128, 2048, 32


@dataclass
class Client:
    port: int
    key: str
    vocab: int
    tokens: int  # of an answer

    def __post_init__(self) -> None:
        self._random = random.Random(0)

    def decode(self, requests: int = 1, **sampling: Any) -> float:
        """Tokens a second over all requests, while all of them are under way. The median of three rounds."""

        async def one_round() -> float:
            asked = (self._arrivals(PROMPT, self.tokens, sampling) for _ in range(requests))
            streams = await asyncio.gather(*asked)
            start, stop = max(times[0] for times in streams), min(times[-1] for times in streams)
            if stop <= start:  # too short a run for that
                start, stop = min(times[0] for times in streams), max(times[-1] for times in streams)
            return sum(start < at <= stop for times in streams for at in times) / (stop - start)

        return statistics.median(asyncio.run(one_round()) for _ in range(3))

    def prefill(self) -> float:
        """Tokens a second, from sending a prompt to its first new token. The median of five."""

        def seconds() -> float:
            began = time.perf_counter()
            return asyncio.run(self._arrivals(PREFILL, 1, {}))[0] - began

        return PREFILL / statistics.median(seconds() for _ in range(5))

    async def _arrivals(self, length: int, tokens: int, sampling: dict[str, Any]) -> list[float]:
        """When each token came. A library's client would take more time than the server."""
        prompt = self._random.choices(range(self.vocab), k=length)
        asked = {"model": "test", "prompt": prompt, "max_tokens": tokens, "temperature": 0, **sampling}
        body = json.dumps({**asked, "stream": True, "ignore_eos": True})
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.key}\r\n"
            f"Content-Type: application/json\r\n"
            f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        times, last = [], b""
        async for line in reader:
            if line.startswith(b"data: {") and b'"choices"' in line:
                times += [time.perf_counter()] * len(json.loads(line[6:])["choices"][0]["text"].split())
            last = line if b"error" in line else last
        writer.close()
        if len(times) != tokens:
            raise RuntimeError(f"{len(times)} of {tokens} tokens came: {last!r}")
        return times
