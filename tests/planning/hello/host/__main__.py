"""Answers every GET with the text."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import read_settings

settings = read_settings()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(settings["text"].encode())


ThreadingHTTPServer(("127.0.0.1", settings["port"]), Handler).serve_forever()
