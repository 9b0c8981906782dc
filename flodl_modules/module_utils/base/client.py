"""Asking a controller for its state, and its model for text. Every failure is a Refusal."""

from __future__ import annotations

import contextlib
import http.client
import io
import itertools
import json
import socket
import ssl
import threading
import time
from typing import IO, Any, Callable, Generator, Iterator, Mapping, Sequence
from urllib.parse import quote

from .address import join_address
from .findings import Refusal, refuse
from .port import HOLD_LIMIT
from .tls import SERVER_NAME, Credentials

CONNECT_TIMEOUT = 5.0
TIMEOUT = 30.0  # for a whole reply, or one line of a stream; a controller sends a line every 2 s
ASK_AGAIN = 0.5
MAX_BODY = 4 << 20
MAX_REPLY = 32 << 20
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")  # by OpenSSL's version
_LOOK = "If the cluster is down, start it with `fdl-deploy up`. Otherwise see `fdl-deploy logs HOST`."


class Client:
    """`connect` returns a fresh stream socket to the controller, of any family.

    With `credentials` it speaks the cluster's TLS. Without, it can only read the state, in plain HTTP.
    `down` is raised where nothing listens.
    """

    def __init__(
        self,
        connect: Callable[[], socket.socket],
        credentials: Credentials | None = None,
        *,
        place: str = "the controller's port",
        timeout: float = TIMEOUT,
        down: Refusal | None = None,
    ) -> None:
        self._connect, self._down = connect, down
        self._context = credentials.client_context() if credentials else None
        self._place = place
        self._timeout = timeout

    @classmethod
    def direct(
        cls,
        address: str,
        port: int,
        credentials: Credentials | None = None,
        *,
        timeout: float = TIMEOUT,
        down: Refusal | None = None,
    ) -> Client:
        def connect() -> socket.socket:
            stream = socket.create_connection((address, port), min(timeout, CONNECT_TIMEOUT))
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return stream

        return cls(connect, credentials, place=join_address(address, port), timeout=timeout, down=down)

    def anonymous(self) -> Client:
        return Client(self._connect, place=self._place, timeout=self._timeout, down=self._down)

    def state(self) -> dict[str, Any]:
        with self._exchange() as exchange:
            return exchange.ask("GET", "/state.json")

    def standing(self) -> dict[str, Any]:
        """Of two controllers either gives the active one's state. This is the word of the one asked."""
        with self._exchange() as exchange:
            return exchange.ask("GET", "/standing", ("standing", "release"))

    def drain(self) -> dict[str, Any]:
        """Have the controller hold new requests for a short while."""
        return self.order("/drain")

    def order(self, path: str) -> dict[str, Any]:
        """Steer the controller by one of its routes. Returns its state."""
        with self._exchange() as exchange:
            return exchange.ask("POST", path)

    def keys(self, method: str, name: str | None = None) -> dict[str, Any]:
        """GET lists the named API keys, PUT issues one unless it exists, and DELETE revokes it."""
        query = "" if name is None else "?name=" + quote(name, safe="", errors="replace")
        with self._exchange() as exchange:
            return exchange.ask(method, f"/keys{query}", ("keys",) if name is None else ("key", "changed"))

    def events(self, path: str) -> Generator[dict[str, Any], None, None]:
        """The lines with which a route answers, up to the one that is `done`."""
        with self._exchange() as exchange:
            yield from exchange.stream(path, b"")

    @contextlib.contextmanager
    def download(self, path: str, request: Any = None) -> Iterator[Download]:
        """A reply of any length. Only a pause in it is limited."""
        with self._exchange() as exchange:
            yield exchange.download(path, json.dumps(request).encode())

    def upload(self, path: str, head: bytes, file: IO[bytes]) -> Generator[dict[str, Any], None, None]:
        """As `events`, for a request of any length: `head`, and then the file."""
        with self._exchange() as exchange:
            yield from exchange.upload(path, itertools.chain([head], iter(lambda: file.read(1 << 16), b"")))

    def generate(
        self,
        *,
        prompt: str | None = None,
        messages: Sequence[Mapping[str, str]] | None = None,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        model: str | None = None,
        node: str | None = None,
        embed: bool = False,
    ) -> Generator[dict[str, Any], None, None]:
        """One {text, token_id} per token, then {done, text, token_ids, finish_reason, prompt_tokens}.

        An event of a chat has the model's thinking, if any, as `reasoning`.
        `model` is one of the served names. `node` is an addr, and picks the copy that has that node.
        With `embed`, the prompt passes through an embedding model, and the only event is {done, token_ids}.
        Closing the iterator ends the request. It waits while a deploy restarts the controller.
        """
        if self._context is None:
            raise refuse("no-key", "Asking the model needs a key.", "Supply the token.", permanent=True)
        request = {
            "prompt": prompt,
            "messages": None if messages is None else [dict(message) for message in messages],
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "seed": seed,
            **{key: value for key, value in (("model", model), ("node", node)) if value is not None},
            **({"embed": True} if embed else {}),
        }
        body = json.dumps(request).encode()
        if len(body) > MAX_BODY:
            raise body_too_large()
        began, failures = time.monotonic(), 0
        while True:
            with contextlib.ExitStack() as held:
                try:
                    events = held.enter_context(self._exchange()).stream("/generate", body)
                except Refusal as refusal:
                    # A controller that makes way for the next may close a connection that it has accepted.
                    failures = {"draining": 0, "controller-unreachable": failures + 1}.get(
                        refusal.findings[0].code, 2
                    )
                    if failures > 1 or time.monotonic() - began > HOLD_LIMIT:
                        raise
                else:
                    yield from events
                    return
            time.sleep(ASK_AGAIN)

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[_Exchange]:
        try:
            stream = self._connect()
        except (OSError, UnicodeError) as error:
            if self._down and isinstance(error, ConnectionRefusedError):
                raise self._down from None
            raise _unreachable(self._place, error) from None
        with contextlib.closing(_Exchange(stream, self._place, self._timeout)) as exchange:
            if self._context:
                exchange.secure(self._context)
            yield exchange


def body_too_large() -> Refusal:
    cause = f"The request is larger than {MAX_BODY >> 20} MiB."
    return refuse("body-too-large", cause, "Send a shorter prompt.", permanent=True)


def _unreachable(place: str, error: BaseException) -> Refusal:
    closed = isinstance(error, (http.client.RemoteDisconnected, ssl.SSLEOFError))
    why = "the connection was closed" if closed else getattr(error, "strerror", None) or error
    return refuse("controller-unreachable", f"Nothing answers at {place}: {why}.", _LOOK)


class Download:
    """A reply that has lines of JSON, and bytes between them."""

    def __init__(self, response: io.BufferedIOBase, explain: Callable[[Exception], Refusal]) -> None:
        self._response, self._explain = response, explain

    def object(self) -> dict[str, Any]:
        """The next line that is not empty."""
        line = b"\n"
        while line == b"\n":
            line = self._read(self._response.readline, MAX_REPLY)
        try:
            return _Exchange._object(line)
        except ValueError as error:
            cut = ConnectionError("the connection closed")
            raise self._explain(error if line.endswith(b"\n") else cut) from None

    def blocks(self, size: int) -> Iterator[bytes]:
        """The next `size` bytes, as they arrive."""
        while size:
            block = self._read(self._response.read1, min(size, 1 << 20))
            size -= len(block)
            yield block

    def _read(self, read: Callable[[int], bytes], most: int) -> bytes:
        try:
            if data := read(most):
                return data
            raise ConnectionError("the connection closed")
        except (OSError, http.client.HTTPException) as error:
            raise self._explain(error) from None


class _Exchange:
    """One request on one connection."""

    def __init__(self, stream: socket.socket, place: str, timeout: float) -> None:
        stream.settimeout(timeout)
        self._place = place
        self._timeout = timeout
        self._http = http.client.HTTPConnection("controller")
        self._http.auto_open = 0
        self._http.sock = stream
        self._brake = stream.dup()  # http.client closes its own handle when a server asks it to
        self._answered = False

    def close(self) -> None:
        self._cut()
        self._http.close()
        self._brake.close()

    def secure(self, context: ssl.SSLContext) -> None:
        with self._bounded():
            self._http.sock = context.wrap_socket(self._http.sock, server_hostname=SERVER_NAME)

    def ask(self, method: str, path: str, fields: Sequence[str] = ("phase", "members")) -> dict[str, Any]:
        """The reply, which must have these fields. Most routes answer with the state."""
        with self._bounded():
            self._http.request(method, path)
            reply = self._object(self._response().read(MAX_REPLY))
            if not reply.keys() >= set(fields):
                raise ValueError(f"{path} lacks {' or '.join(fields)}")
        return reply

    def stream(self, path: str, body: bytes) -> Iterator[dict[str, Any]]:
        """Returns once the controller has accepted the request."""
        with self._bounded():
            self._http.request("POST", path, body, {"Content-Type": "application/json"})
            response = self._response()
            if response.getheader("content-type") != "application/x-ndjson":
                raise ValueError("the reply is not a stream of JSON lines")
        self._answered = True
        return self._events(response)

    def upload(self, path: str, blocks: Iterator[bytes]) -> Iterator[dict[str, Any]]:
        """Only the time for each block is limited."""
        try:
            self._http.request("POST", path, blocks)
        except (OSError, http.client.HTTPException) as error:
            raise self._explain(error) from None
        with self._bounded():
            response = self._response()
        self._answered = True
        return self._events(response)

    def download(self, path: str, body: bytes) -> Download:
        with self._bounded():
            self._http.request("POST", path, body, {"Content-Type": "application/json"})
            response = self._response()
        self._answered = True
        return Download(response, self._explain)

    def _events(self, response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
        while True:
            with self._bounded():
                line = response.readline(MAX_REPLY)
                if not line.endswith(b"\n"):
                    raise ConnectionError("the connection closed")
                event = self._object(line) if line.strip() else {}
            if event:
                yield event
            if event.get("done"):
                return

    def _response(self) -> http.client.HTTPResponse:
        response = self._http.getresponse()
        if response.status != 200:
            with contextlib.suppress(ValueError):
                self._object(response.read(MAX_REPLY))
            raise ValueError(f"HTTP status {response.status}")
        return response

    @staticmethod
    def _object(data: bytes) -> dict[str, Any]:
        """The JSON object, unless it carries a refusal, which is raised."""
        try:
            reply = json.loads(data)
            if "refusal" in reply.keys():  # noqa: SIM118 - only an object has keys
                raise Refusal.from_json(reply["refusal"])
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            raise ValueError("the reply is not a controller's JSON") from None
        return dict(reply)

    def _cut(self) -> None:
        with contextlib.suppress(OSError):
            self._brake.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _bounded(self) -> Iterator[None]:
        """A socket's timeout restarts with every byte; this one does not."""
        late = threading.Event()

        def expire() -> None:
            late.set()
            self._cut()

        timer = threading.Timer(self._timeout, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        except (OSError, http.client.HTTPException, ValueError) as error:
            silence = TimeoutError(f"no reply in {self._timeout:g} s")
            raise self._explain(silence if late.is_set() else error) from None
        finally:
            timer.cancel()

    def _explain(self, error: Exception) -> Refusal:
        if isinstance(error, ssl.SSLCertVerificationError):
            cause = f"What answers at {self._place} does not hold the token that this client has."
            fix = "Use the token that the cluster was deployed with, or run `fdl-deploy up` with this one."
            return refuse("wrong-token", cause, fix, permanent=True)
        if getattr(error, "reason", None) in _NOT_TLS:
            cause = f"What answers at {self._place} is not a controller of this version: it speaks no TLS."
            fix = "Run `fdl-deploy up`. If another program holds the port, stop it or change deploy.port."
            return refuse("not-a-controller", cause, fix)
        broken = isinstance(error, (OSError, http.client.IncompleteRead))
        if broken and self._answered:
            why = str(error) if isinstance(error, OSError) else "the connection closed"
            return refuse("controller-lost", f"The answer from {self._place} broke off: {why}.", _LOOK)
        if broken:
            return _unreachable(self._place, error)
        why = "it does not speak HTTP" if isinstance(error, http.client.HTTPException) else str(error)
        return refuse(
            "not-a-controller",
            f"What answers at {self._place} is not a controller: {why}.",
            "Stop the program that holds the port, or set deploy.port to a free one.",
        )
