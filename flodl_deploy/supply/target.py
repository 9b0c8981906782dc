"""The platform that wheels are gathered for."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from flodl_modules.module_utils.base.findings import refuse

STANDALONE = "3.11"
OWN_PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")  # those that torch has wheels for
GLIBC = (2, 28)  # torch's floor, so one set of wheels serves every host that can run it
CONDA_SUBDIRS = {"linux-x86_64": "linux-64", "linux-aarch64": "linux-aarch64", "darwin-arm64": "osx-arm64"}


@dataclass(frozen=True)
class Target:
    os: str
    machine: str
    python: str = STANDALONE

    @classmethod
    def named(cls, name: str, where: str) -> Target:
        if name not in CONDA_SUBDIRS:
            cause = f"torch has no build for {name} ({where})."
            raise refuse(
                "unsupported-platform", cause, f"Use one of {', '.join(CONDA_SUBDIRS)}.", permanent=True
            )
        os, machine = name.split("-")
        return cls(os, machine)

    @classmethod
    def here(cls) -> Target:
        return cls.named(f"{sys.platform}-{platform.machine()}", "this machine")

    @classmethod
    def of_host(cls, host: str, system: Mapping[str, Any]) -> Target:
        """From the `system` of a probe's report. Refuses a platform that torch does not run on."""
        target = cls.named(f"{system['os']}-{system['machine']}", host)
        libc = system["libc"]
        if target.os == "linux" and (not libc or tuple(map(int, libc.split(".")[:2])) < GLIBC):
            cause = f"torch needs glibc 2.28 or newer, and {host} has {libc or 'another C library'}."
            fix = "Use Debian 10, Ubuntu 20.04, Rocky 8 or anything newer that has glibc."
            raise refuse("unsupported-platform", cause, fix, permanent=True)
        return replace(target, python=".".join(system["python"].split(".")[:2]))

    @property
    def platform(self) -> str:
        return f"{self.os}-{self.machine}"

    def __str__(self) -> str:
        return f"{self.platform}-py{self.python}"

    def pip_arguments(self) -> list[str]:
        if self.os == "darwin":
            tags = ["macosx_14_0"]
        else:
            tags = [f"manylinux_2_{minor}" for minor in range(GLIBC[1], 4, -1)]
            tags += ["manylinux2014", "linux"]  # PyTorch gives triton-rocm the last
        platforms = [f"--platform={tag}_{self.machine}" for tag in tags]
        return [*platforms, f"--python-version={self.python}", "--implementation=cp", "--only-binary=:all:"]

    def markers(self) -> dict[str, str]:
        """The environment in which requirements' markers are evaluated."""
        return {
            "os_name": "posix",
            "sys_platform": self.os,
            "platform_system": self.os.capitalize(),
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.0",
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
        }
