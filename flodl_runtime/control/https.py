"""HTTPS for a controller, decrypted by a process of its own.

A TLS session cannot move to another process. This one outlives its controller for as long as it has
connections, so a request that is held across a restart is held over HTTPS too. It starts on first use.
"""

from __future__ import annotations

import asyncio
import asyncio.sslproto
import contextlib
import json
import os
import socket
import ssl
import subprocess
import sys

from flodl_modules.module_utils.base.tls import Identity

from ..links.credentials import derive
from ..process import python_command
from .config import CommonConfig

_BLOCK = 32 << 10
_SEND_TIMEOUT = 60.0
_TRIES, _PAUSE = 50, 0.2  # for room in the channel to the process


def shrink_tls_buffers() -> None:
    """asyncio gives each connection 256 KiB before its handshake, which a flood of strangers multiplies."""
    asyncio.sslproto.SSLProtocol.max_size = _BLOCK  # type: ignore[attr-defined,misc,unused-ignore]


class HttpsProxy:
    """The controller's handle on that process."""

    def __init__(self, config: CommonConfig) -> None:
        self._config = config
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def take(self, stream: socket.socket) -> socket.socket:
        """A socket that carries the same connection in plain text. The caller closes `stream`."""
        for _ in range(_TRIES):
            with contextlib.suppress(BlockingIOError):  # a burst has filled the channel
                return self._pass_on(stream)
            await asyncio.sleep(_PAUSE)
        return self._pass_on(stream)

    def _pass_on(self, stream: socket.socket) -> socket.socket:
        if self._running is None or self._running[0].poll() is not None:
            self._running = self._start()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            socket.send_fds(self._running[1], [b"+"], [stream.fileno(), theirs.fileno()])
            on_failure.pop_all()
        ours.setblocking(False)
        return ours

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        config, (ours, theirs) = self._config, socket.socketpair()
        own = config.certificate and vars(config.certificate)
        told = {"channel": theirs.fileno(), "own": own, "token": config.token, "names": config.names}
        with theirs:  # it gets no output of ours: the agent waits for that to close
            process = subprocess.Popen(
                python_command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        assert process.stdin
        with process.stdin:
            process.stdin.write(json.dumps(told).encode())
        ours.setblocking(False)
        return process, ours


async def _serve(channel: socket.socket, context: ssl.SSLContext) -> None:
    relays: set[asyncio.Task[None]] = set()
    while True:
        message, numbers, _, _ = await asyncio.to_thread(socket.recv_fds, channel, 1, 2)
        if not message:
            break
        if len(numbers) == 2:
            outer, inner = (socket.socket(fileno=one) for one in numbers)
            relay = asyncio.create_task(_relay(outer, inner, context))
            relays.add(relay)
            relay.add_done_callback(relays.discard)
        elif numbers:  # out of descriptors
            os.close(numbers[0])
    await asyncio.gather(*relays, return_exceptions=True)


async def _relay(outer: socket.socket, inner: socket.socket, context: ssl.SSLContext) -> None:
    """Until the controller closes its end, so that its limits on connections and time hold here too."""
    loop, requests = asyncio.get_running_loop(), asyncio.StreamReader()
    answers, controller = await asyncio.open_connection(sock=inner)
    clients: list[asyncio.StreamWriter] = []

    async def pass_requests() -> None:
        with contextlib.suppress(OSError):
            protocol = asyncio.StreamReaderProtocol(requests, lambda _, client: clients.append(client))
            await loop.connect_accepted_socket(lambda: protocol, outer, ssl=context)
            await copy_stream(requests, controller, None)
        with contextlib.suppress(OSError):
            controller.write_eof()

    passing = asyncio.create_task(pass_requests())
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        if first := await answers.read(_BLOCK):
            clients[0].write(first)
            await copy_stream(answers, clients[0], _SEND_TIMEOUT)
            clients[0].close()
            await asyncio.wait_for(clients[0].wait_closed(), _SEND_TIMEOUT)
    passing.cancel()
    for writer in (controller, *clients):
        writer.transport.abort()


async def copy_stream(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, timeout: float | None
) -> None:
    while block := await source.read(_BLOCK):
        sink.write(block)
        await asyncio.wait_for(sink.drain(), timeout)


def _main() -> None:
    told = json.load(sys.stdin)
    identity = (
        Identity(**told["own"]) if told["own"] else derive("https_identity", told["token"], told["names"])
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    identity.load_into(context)
    shrink_tls_buffers()
    asyncio.run(_serve(socket.socket(fileno=told["channel"]), context))


if __name__ == "__main__":
    _main()
