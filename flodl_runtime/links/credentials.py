"""A process's certificates, made by a child: `cryptography` would add half to an idle agent's memory."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
from typing import Any

from flodl_modules.module_utils.base.tls import Credentials, Identity

from ..process import python_command

_LIMIT = 120.0


def derive(maker: str, *arguments: Any) -> Identity:
    """What the function of that name in `certificates` returns."""
    request = json.dumps([maker, *arguments]).encode()
    made = subprocess.check_output(python_command(__name__), input=request, timeout=_LIMIT)
    return Identity(**json.loads(made))


@functools.cache
def host_credentials(token: str) -> Credentials:
    own = derive("host_identity", token)
    return Credentials(own, own.certificate)


if __name__ == "__main__":
    from . import certificates

    maker, *arguments = json.load(sys.stdin)
    json.dump(vars(getattr(certificates, maker)(*arguments)), sys.stdout)
