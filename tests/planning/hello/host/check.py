"""Exits 0 if the service answers with the text."""

import sys
from http.client import HTTPConnection

from . import read_settings

settings = read_settings()
connection = HTTPConnection("127.0.0.1", settings["port"], timeout=5)
connection.request("GET", "/")
if connection.getresponse().read() != settings["text"].encode():
    sys.exit("it answers with another text.")
