"""The host's end of a transfer. This file's text is run with `python3 -c`, so it imports nothing of ours.

Standard input holds one line of JSON and then the bytes of its pieces. A file grows as SHA256.part
and loses that ending once its hash is right. The reply says how much of each file is here.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import pwd
import signal
from typing import Any


def held(path: str) -> int:
    return next((os.path.getsize(name) for name in (path, path + ".part") if os.path.exists(name)), 0)


def append(path: str, offset: int, length: int, stall: int) -> None:
    fits = not os.path.exists(path) and held(path) == offset
    with open(path + ".part" if fits else os.devnull, "ab") as stream:
        while length:
            signal.alarm(stall)
            block = os.read(0, min(length, 1 << 20))
            if not block:
                raise EOFError("the sender went away")
            stream.write(block)
            length -= len(block)


def seal(path: str, stall: int) -> bool:
    hasher = hashlib.sha256()
    with open(path + ".part", "ab+") as stream:
        stream.seek(0)
        for block in iter(lambda: stream.read(1 << 20), b""):
            signal.alarm(stall)
            hasher.update(block)
        signal.alarm(10 * stall)
        os.fsync(stream.fileno())
    sound = hasher.hexdigest() == os.path.basename(path)
    os.replace(path + ".part", path) if sound else os.unlink(path + ".part")
    return sound


def receive(request: dict[str, Any]) -> dict[str, Any]:
    stall = request["stall"]
    signal.alarm(stall)
    if os.geteuid() == 0:
        user = pwd.getpwnam(request["user"])
        if user.pw_uid:
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
    if "read" in request:
        with open(request["read"]) as stream:
            return {"text": stream.read(4096)}
    os.makedirs(request["folder"], mode=0o700, exist_ok=True)
    os.chdir(request["folder"])
    for name, offset, length in request["pieces"]:
        append(name, offset, length, stall)
    due = [name for name, size in request["sizes"].items() if held(name) >= size and not os.path.exists(name)]
    damaged = [name for name in due if not seal(name, stall)]
    return {"held": {name: held(name) for name in request["sizes"]}, "damaged": damaged}


def main() -> None:
    request = json.loads(io.FileIO(0, closefd=False).readline())  # unbuffered: the pieces follow
    try:
        reply = receive(request)
    except OSError as error:
        reply = {"errno": error.errno}
        while os.read(0, 1 << 20):  # or the sender would see a broken pipe instead of the reason
            signal.alarm(request["stall"])
    print("\n" + json.dumps(reply))


if __name__ == "__main__":
    main()
