"""Stands in for floDl's launcher: one loopback port for agents and for /state.json. Usage: PORT TOKEN.

A member's `result` is what its binary computed. The run ends for all when this process does.
"""

import json
import socketserver
import sys

MEMBERS = {}


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        verb, argument, result = [*self.rfile.readline().decode().split(), "", "", ""][:3]
        if verb == "GET":
            while self.rfile.readline().strip():
                pass
            state = json.dumps({"phase": "waiting", "members": list(MEMBERS.values())})
            self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(state)}\r\n\r\n{state}".encode())
        elif verb == "JOIN":
            hello = json.loads(bytes.fromhex(argument))
            if hello.pop("salt_hex", None) == sys.argv[2]:
                member = MEMBERS[hello["host"]] = {**hello, "result": result}
                self.rfile.read()
                if MEMBERS[hello["host"]] is member:
                    del MEMBERS[hello["host"]]


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.allow_reuse_address = True
    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
