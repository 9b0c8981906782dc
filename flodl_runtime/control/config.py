"""The settings that every controller has."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from flodl_modules.module_utils.base.tls import Identity

from ..settings import Settings


@dataclass(frozen=True)
class CommonConfig:
    cluster: str
    release: str
    bind: str
    port: int
    token: str = field(repr=False)
    state_dir: Path
    stall_timeout: float
    names: tuple[str, ...]  # by which clients reach it, for the cluster's own HTTPS certificate
    certificate: Identity | None  # the user's, in place of that

    @classmethod
    def parse(cls, settings: Settings) -> CommonConfig:
        stored = Settings.read(settings.path("certificate_file")) if settings.has("certificate") else None
        return CommonConfig(
            cluster=settings.text("cluster"),
            release=settings.text("release"),
            bind=settings.text("bind"),
            port=settings.count("port", 65535),
            token=settings.token(),
            state_dir=settings.path("state_dir"),
            stall_timeout=settings.seconds("stall_timeout"),
            names=tuple(settings.texts("names")),
            certificate=Identity(stored.text("certificate"), stored.text("key")) if stored else None,
        )
