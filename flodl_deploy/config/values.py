"""The small languages inside values. Each parser raises ValueError, with a hint where it has one."""

from __future__ import annotations

import difflib
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterable

from flodl_modules.module_utils.base.remote import Remote, parse_endpoint, parse_host, parse_ip, parse_ssh

_DEVICES = {
    "cpu": (),
    "metal": ("mtl",),
    "mlx": (),
    "ane": ("coreml", "neural-engine"),
    "cuda": ("nvidia",),
    "rocm": ("hip", "amd"),
    "xdna": ("aie", "aie2", "ryzenai", "ryzen-ai", "amdnpu"),
    "egpu": ("tbgpu", "thunderbolt"),
    "oneapi": ("levelzero", "level-zero", "l0", "intel", "sycl"),
    "gpu": ("wgpu",),
    "vulkan": ("vk",),
    "opengl": ("gl",),
    "directx": ("dx12", "d3d12"),
    "webgpu": (),
    "tpu": (),
    "hexagon": ("htp", "qnn"),
}
DEVICES = {alias: name for name, aliases in _DEVICES.items() for alias in (name, *aliases)}
# Spellings from other tools that are too far from ours for a comparison of letters.
_MEANT = {"fp16": "f16", "fp32": "f32", "float16": "f16", "float32": "f32", "bfloat16": "bf16", "half": "f16"}
_MEANT |= {"mps": "metal", "fp8e4m3": "f8e4m3", "address": "addr", "addr": "address", "hostname": "host"}


def closest(word: str, known: Iterable[str]) -> str | None:
    choices, word = list(known), word[:100].strip().lower()
    if _MEANT.get(word) in choices:
        return _MEANT[word]
    return next(iter(difflib.get_close_matches(word, choices, 1, 0.65)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    match = closest(word, known)
    return f"Did you mean {match}? " if match else ""


def parse_addr(text: str) -> tuple[str, int]:
    host, port = parse_endpoint(text)
    if port is None:
        raise ValueError(
            "An IPv6 address needs brackets before its port. " if ":" in host else "Add the port. "
        )
    return host, port


def parse_devices(text: str) -> tuple[str, ...]:
    names = [name for name in re.split(r"[+,;\s]+", text.lower()) if name]
    for name in names:
        if name not in DEVICES:
            raise ValueError(did_you_mean(name, DEVICES))
    if not names:
        raise ValueError
    return tuple(dict.fromkeys(DEVICES[name] for name in names))


def parse_layers(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})\s*:\s*([0-9]{1,6})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise ValueError
    return int(found[1]), int(found[2])


def _check_sshfs(text: str) -> None:
    if not text.startswith("sshfs://"):
        raise ValueError
    Remote.parse(text.removeprefix("sshfs://"))


def is_local_source(text: str) -> bool:
    """Whether source.from names a folder on the control node."""
    return text.startswith((".", "/", "~"))


def _check_source(text: str) -> None:
    scheme, _, rest = text.partition("://")
    if is_local_source(text) and text.isprintable():
        return
    if scheme == "rsync":
        Remote.parse(rest)
    elif scheme in ("git+https", "git+ssh", "git+file"):
        url, _, ref = rest.rpartition("#")
        if not url or not ref:
            raise ValueError("End it with #branch, #tag or #commit. ")
        if url.startswith("-") or ref.startswith("-") or not text.isprintable():
            raise ValueError
    elif scheme != "file" or not rest.startswith("/") or not text.isprintable():
        raise ValueError


def _check_subnet(text: str) -> None:
    try:
        wide = "/" not in text or ipaddress.IPv4Network(text, strict=False).prefixlen < 16
    except ValueError:
        raise ValueError from None
    if wide:
        raise ValueError


def _check_private_subnet(text: str) -> None:
    ranges = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")
    try:
        subnet = ipaddress.IPv4Network(text)
    except ValueError:
        raise ValueError from None
    if not 16 <= subnet.prefixlen <= 24 or not any(
        subnet.subnet_of(ipaddress.IPv4Network(r)) for r in ranges
    ):
        raise ValueError


# The schema's `format` names.
FORMATS: dict[str, Callable[[str], object]] = {
    "host": parse_host,
    "endpoint": parse_endpoint,
    "addr": parse_addr,
    "ssh": parse_ssh,
    "devices": parse_devices,
    "layers": parse_layers,
    "source": _check_source,
    "sshfs": _check_sshfs,
    "subnet": _check_subnet,
    "private-subnet": _check_private_subnet,
}


def same_as(host: str) -> str:
    """One spelling for all the ways to write a name or an address."""
    name = str(parse_ip(host) or host.lower().removesuffix("."))
    return "127.0.0.1" if name == "localhost" else name


def names_loopback(host: str) -> bool:
    address = parse_ip(same_as(host))
    return bool(address and address.is_loopback)


def names_every_interface(host: str) -> bool:
    address = parse_ip(host)
    return bool(address and address.is_unspecified)


def names_this_machine(host: str) -> bool:
    """By its spelling alone: nothing is looked up."""
    own = os.environ.get("FLODL_HOST_NAME") or socket.gethostname()
    return names_loopback(host) or same_as(host) == same_as(own)
