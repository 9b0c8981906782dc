"""Asking a controller for its state, and its model for text. Every failure is a Refusal."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import threading
from typing import Any, Callable, Iterator, Mapping, Sequence

from .address import join_address
from .findings import Refusal, refuse
from .proof import authorization

CONNECT_TIMEOUT = 5.0
TIMEOUT = 30.0  # for a whole reply, or one line of a stream; a controller sends a line every 2 s
MAX_HOLD = 3600.0
MAX_BODY = 4 << 20
MAX_REPLY = 32 << 20
_LOOK = "If the cluster is down, start it with `fdl-deploy up`. Otherwise see `fdl-deploy logs HOST`."


class Client:
    """`connect` returns a fresh stream socket to the controller, of any family."""

    def __init__(
        self,
        connect: Callable[[], socket.socket],
        key: str | None = None,
        *,
        place: str = "the controller's port",
        timeout: float = TIMEOUT,
    ) -> None:
        self._connect = connect
        self._key = key
        self._place = place
        self._timeout = timeout

    @classmethod
    def direct(cls, address: str, port: int, key: str | None = None, *, timeout: float = TIMEOUT) -> Client:
        def connect() -> socket.socket:
            return socket.create_connection((address, port), min(timeout, CONNECT_TIMEOUT))

        return cls(connect, key, place=join_address(address, port), timeout=timeout)

    def state(self) -> dict[str, Any]:
        with self._exchange() as exchange:
            return exchange.get("/state.json", "phase", "members")

    def drain(self) -> dict[str, Any]:
        """Have the controller hold new requests for a short while."""
        return self.order("/drain")

    def order(self, path: str) -> dict[str, Any]:
        """Steer the controller by one of its routes. Returns its state."""
        with self._exchange() as exchange:
            nonce = str(exchange.get("/challenge", "nonce")["nonce"])
            return exchange.post(path, authorization(self._key or "", nonce, path, b""))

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
    ) -> Iterator[dict[str, Any]]:
        """One {text, token_id} per token, then {done, text, token_ids, finish_reason, prompt_tokens}.

        Closing the iterator ends the request.
        """
        if self._key is None:
            raise refuse("no-key", "Asking the model needs a key.", "Supply the token.", permanent=True)
        request = {
            "prompt": prompt,
            "messages": None if messages is None else [dict(message) for message in messages],
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "seed": seed,
        }
        body = json.dumps(request).encode()
        if len(body) > MAX_BODY:
            raise body_too_large()
        with self._exchange() as exchange:
            for last in (False, True):
                challenge = exchange.get("/challenge", "nonce")
                proof = authorization(self._key, str(challenge["nonce"]), "/generate", body)
                try:
                    yield from exchange.stream("/generate", body, proof, _hold_of(challenge))
                    return
                except Refusal as refusal:  # a held request meets a controller that did not set its challenge
                    if last or refusal.findings[0].code != "bad-challenge":
                        raise

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[_Exchange]:
        try:
            stream = self._connect()
        except (OSError, UnicodeError) as error:
            raise _unreachable(self._place, error) from None
        exchange = _Exchange(stream, self._place, self._timeout)
        try:
            yield exchange
        finally:
            exchange.close()


def _hold_of(challenge: Mapping[str, Any]) -> float:
    """For how long the controller says that a deploy may keep a request waiting."""
    hold = challenge.get("hold")
    return min(hold, MAX_HOLD) if isinstance(hold, (int, float)) and hold > 0 else 0.0


def body_too_large() -> Refusal:
    cause = f"The request is larger than {MAX_BODY >> 20} MiB."
    return refuse("body-too-large", cause, "Send a shorter prompt.", permanent=True)


def _unreachable(place: str, error: BaseException) -> Refusal:
    why = getattr(error, "strerror", None) or error
    return refuse("controller-unreachable", f"Nothing answers at {place}: {why}.", _LOOK)


class _Exchange:
    """Requests on one connection, since each may cost an SSH login."""

    def __init__(self, stream: socket.socket, place: str, timeout: float) -> None:
        stream.settimeout(timeout)
        self._stream = stream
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

    def get(self, path: str, *keys: str) -> dict[str, Any]:
        with self._bounded():
            self._http.request("GET", path)
            reply = self._object(self._response().read(MAX_REPLY))
            if not all(key in reply for key in keys):
                raise ValueError(f"{path} lacks {' or '.join(keys)}")
        self._answered = True
        return reply

    def post(self, path: str, proof: str) -> dict[str, Any]:
        with self._bounded():
            self._http.request("POST", path, b"", {"Authorization": proof})
            return self._object(self._response().read(MAX_REPLY))

    def stream(self, path: str, body: bytes, proof: str, hold: float) -> Iterator[dict[str, Any]]:
        self._stream.settimeout(self._timeout + hold)
        with self._bounded(hold):
            self._http.request(
                "POST", path, body, {"Authorization": proof, "Content-Type": "application/json"}
            )
            response = self._response()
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
    def _bounded(self, extra: float = 0.0) -> Iterator[None]:
        """A socket's timeout restarts with every byte; this one does not."""
        late = threading.Event()

        def expire() -> None:
            late.set()
            self._cut()

        timer = threading.Timer(self._timeout + extra, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        except (OSError, http.client.HTTPException, ValueError) as error:
            silence = TimeoutError(f"no reply in {self._timeout + extra:g} s")
            raise self._explain(silence if late.is_set() else error) from None
        finally:
            timer.cancel()

    def _explain(self, error: Exception) -> Refusal:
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
