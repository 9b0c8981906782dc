"""Stands in for floDl 0.8's launcher with `start: manual`. Usage: PORT TOKEN [QUORUM [ADDRESS]].

As the real one, it never drops a member, refuses a repeated name and another model, hangs up on a wrong
token, and exits 0 when a run has ended in any way. program/agent.h is the other end.
/seen.json is for tests alone: each member's hello, what its binary computed, and the count of refusals.
"""

import contextlib
import json
import os
import socketserver
import sys
import threading
import time

PORT, TOKEN = int(sys.argv[1]), sys.argv[2]
QUORUM = int(sys.argv[3]) if sys.argv[3:] else 1
ADDRESS = sys.argv[4] if sys.argv[4:] else "127.0.0.1"
WINDOW, CAP, MOST_REFUSALS = 300, 3600, 1024
TURN = threading.Lock()
LINKS, THREADS = [], []
SEEN = {"members": [], "refusals": 0, "admitted_after": []}
STATE = {"min_rank_start": QUORUM, "target_ranks": None, "start_mode": "manual", "start_armed": False}
STATE["members"] = []


def age():
    return time.monotonic() - OPENED


def publish(phase=None):
    """The countdowns move only here."""
    count = len(STATE["members"])
    STATE.update(phase=phase or ("staging" if count >= QUORUM else "waiting"))
    STATE.update(joined_ranks=count, joined_hosts=count, cap_remaining_secs=int(CAP - age()))
    STATE.update(window_remaining_secs=int(WINDOW - age()) if age() < WINDOW else None)


def objection(hello):
    host, signature = hello["host"], hello.get("model_sig_hex")
    if any(member["host"] == host for member in STATE["members"]):
        return f'host "{host}" already joined this run (duplicate join)'
    first = next(filter(None, (member.get("model_sig_hex") for member in SEEN["members"])), None)
    if signature and first and signature != first:
        return "model mismatch: the model this box builds differs from the cohort's"
    return None


def train():
    with TURN:
        publish("training")
    for link in LINKS:
        with contextlib.suppress(OSError):
            link.sendall(b"GO\n")
    for thread in THREADS:
        thread.join()
    time.sleep(0.1)  # for the reply to /start
    os._exit(0)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        verb, argument, result = [*self.rfile.readline().decode().split(), "", "", ""][:3]
        if verb in ("GET", "POST"):
            while self.rfile.readline().strip():
                pass
            with TURN:
                status, reply = self.answer(verb, argument)
                body = json.dumps(reply)
            head = f"HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len(body)}"
            self.wfile.write(f"{head}\r\n\r\n{body}".encode())
        elif verb == "JOIN" and self.admit(json.loads(bytes.fromhex(argument)), result):
            with contextlib.suppress(OSError):
                self.rfile.read()

    def answer(self, verb, target):
        path, _, query = target.partition("?")
        if verb == "GET" and path in ("/", "/state.json", "/seen.json"):
            return 200, SEEN if path == "/seen.json" else STATE
        if (verb, path) != ("POST", "/start"):
            return 404, {"error": "not found"}
        if self.client_address[0] != "127.0.0.1" and query != f"token={TOKEN}":
            return 403, {"error": "start refused: non-loopback peer without a valid token"}
        if STATE["phase"] == "waiting":
            return 409, {"error": f"quorum not met: {STATE['joined_ranks']}/{QUORUM} ranks joined"}
        if STATE["phase"] != "staging":
            return 409, {"error": f"window is not open (phase: {STATE['phase']})"}
        STATE["start_armed"] = True
        publish("forming")
        threading.Thread(target=train).start()
        return 200, {"armed": True, "joined_ranks": STATE["joined_ranks"], "min_rank_start": QUORUM}

    def admit(self, hello, result):
        with TURN:
            if STATE["phase"] not in ("waiting", "staging"):
                return False
            trusted = hello.pop("salt_hex", None) == TOKEN
            if not trusted or objection(hello):
                SEEN["refusals"] += 1
                if SEEN["refusals"] > MOST_REFUSALS:
                    os._exit(1)
                self.wfile.write(f"REJECT {objection(hello)}\n".encode() if trusted else b"")
                return False
            rank = len(LINKS)
            self.wfile.write(f"ACCEPT {rank}\n".encode())
            member = {"host": hello["host"], "ranks": [rank], "local_devices": [0], "gpus": ["spoofed"]}
            STATE["members"].append(
                {**member, "libtorch": hello.get("libtorch"), "joined_at_secs": int(age())}
            )
            SEEN["members"].append({**hello, "result": result})
            SEEN["admitted_after"].append(age())
            LINKS.append(self.connection)
            THREADS.append(threading.current_thread())
            publish()
            return True


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.allow_reuse_address = True
    socketserver.ThreadingTCPServer.request_queue_size = 128
    server, OPENED = socketserver.ThreadingTCPServer((ADDRESS, PORT), Handler), time.monotonic()
    publish()
    server.serve_forever()
