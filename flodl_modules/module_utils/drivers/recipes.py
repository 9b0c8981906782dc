"""Which repository, packages and services make a vendor's driver on a machine. It touches nothing.

A pin names the exact version: an upgrade within NVIDIA's branch also breaks the loaded module, and RHEL 10
has no module streams.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping, Sequence

from ..base.findings import Refusal, refuse
from ..base.looks import listed
from .machine import Machine, version_key

NVIDIA_SITE = "https://developer.download.nvidia.com/compute/cuda/repos"
AMD_SITE, AMD_KEY = "https://repo.radeon.com/amdgpu", "https://repo.radeon.com/rocm/rocm.gpg.key"
AMD_RELEASE = "31.60"
MODULES = {"nvidia": "nvidia", "amd": "amdgpu"}

TURING = 0x1E00  # from this device id on, the open kernel modules work
LAST_WITH_BOTH = 0x2900  # from Blackwell on, only they do
GRACE_HOPPER = (0x2342, 0x2348)  # which needs them too
LAST_FOR_OLD_CARDS = 580  # the last branch for Maxwell, Pascal and Volta, and the first with today's names
FIRST_ONLY_OPEN = 615  # whose packages with the proprietary names install the open modules
# By NVIDIA's name for a distribution: its signing key, and the branch to take if the file names none.
NVIDIA_REPOSITORIES = {
    "debian12": ("3bf863cc", "580"),
    "debian13": ("8793F200", "595"),
    "ubuntu2204": ("3bf863cc", "580"),
    "ubuntu2404": ("3bf863cc", "580"),
    "ubuntu2604": ("60DF8A40", "595"),
    "rhel8": ("D42D0685", "580"),
    "rhel9": ("D42D0685", "580"),
    "rhel10": ("CDF6BA43", "580"),
}
NVIDIA_PACKAGES = {  # with the open kernel modules, and with the proprietary ones
    "debian": (
        ["nvidia-driver-cuda", "nvidia-kernel-open-dkms"],
        ["nvidia-driver-cuda", "nvidia-kernel-dkms"],
    ),
    "ubuntu": (["nvidia-open"], ["cuda-drivers"]),
    "rhel": (
        ["nvidia-driver-cuda", "kmod-nvidia-open-dkms"],
        ["nvidia-driver-cuda", "kmod-nvidia-latest-dkms"],
    ),
}
NVIDIA_NAMES = ("*nvidia*", "libnv*", "libcuda*", "libxnvctrl*", "cuda-drivers*")
AMD_SUITES = {
    "debian12": "jammy",
    "debian13": "noble",
    "ubuntu2204": "jammy",
    "ubuntu2404": "noble",
    "ubuntu2604": "resolute",
}
PERSISTENCE = "[Service]\nExecStartPost=-+/usr/bin/nvidia-smi --persistence-mode=1\n"


@dataclass(frozen=True)
class DriverSettings:
    """What the cluster file says of one vendor."""

    version: str | None = None
    mirror: str | None = None
    key: str | None = None  # the text of the key that signs the repository
    modules: str | None = None  # open or proprietary
    fabric_manager: bool | None = None


@dataclass(frozen=True)
class Recipe:
    vendor: str
    version: str  # NVIDIA's branch or exact version, or AMD's release
    url: str
    suite: str  # for apt: what follows the URL
    key_url: str
    pinned: Sequence[str]
    names: Sequence[str]  # patterns for all of the driver's packages
    lockstep: bool = False  # they all have the driver's version
    support: Sequence[str] = ()  # installed in any version
    units: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)

    @property
    def module(self) -> str:
        return MODULES[self.vendor]


def vendors_for(by_vendor: Mapping[str, DriverSettings], machine: Machine, *, baking: bool) -> list[str]:
    """A host gets the drivers of its cards. A builder gets those that the file names, if it names any."""
    found = [vendor for vendor, cards in (("nvidia", machine.nvidia), ("amd", machine.amd)) if cards]
    if not baking:
        return [vendor for vendor in found if vendor in by_vendor or not by_vendor]
    if not (by_vendor or found):
        cause = "The builder has no GPU, so nothing says which driver its clones need."
        raise refuse("missing-key", cause, "Add `nvidia: {}` or `amd: {}` to deploy.drivers.", permanent=True)
    return list(by_vendor) or found


def is_of(version: str, wanted: str) -> bool:
    """Whether an NVIDIA version is the wanted one, or of the wanted branch."""
    return f"{version}.".startswith(f"{wanted}.")


def recipe_for(vendor: str, settings: DriverSettings, machine: Machine, pinned: str | None) -> Recipe:
    """`pinned` is the version that an earlier run chose. It stays unless the file asks for another."""
    family, release = machine.family, machine.release
    distribution = family + (release.replace(".", "") if family == "ubuntu" else release.partition(".")[0])
    if distribution not in NVIDIA_REPOSITORIES or machine.arch not in ("x86_64", "aarch64"):
        raise _unsupported(f"No driver is known for {family} {release} on {machine.arch}")
    if machine.kernel is None:
        raise _unsupported("This host has no kernel in /lib/modules to build a driver for")
    if vendor == "amd":
        return _amd(settings, machine, distribution, settings.version or pinned or AMD_RELEASE)
    key, usual = NVIDIA_REPOSITORIES[distribution]
    version = pinned if pinned and is_of(pinned, settings.version or pinned) else settings.version or usual
    site = (settings.mirror or NVIDIA_SITE).rstrip("/")
    url = f"{site}/{distribution}/{machine.arch.replace('aarch64', 'sbsa')}"
    packages = [
        *NVIDIA_PACKAGES[family][not _uses_open_modules(settings, machine, version)],
        "nvidia-persistenced",
    ]
    units, support = ["nvidia-persistenced.service"], []
    files = {"/etc/systemd/system/nvidia-persistenced.service.d/flodl.conf": PERSISTENCE}
    if machine.fabric if settings.fabric_manager is None else settings.fabric_manager:
        packages.append("nvidia-fabricmanager")
        units.append("nvidia-fabricmanager.service")
        if machine.fabric != "switches":  # NVLink 5 is managed like InfiniBand, and an image may meet it
            support = ["nvlsm", "infiniband-diags"]
            files["/etc/systemd/system/nvidia-fabricmanager.service.d/flodl.conf"] = (
                "[Service]\nExecStartPre=-/sbin/modprobe ib_umad\n"
            )
    return Recipe(
        vendor, version, url, "/", f"{url}/{key}.pub", packages, NVIDIA_NAMES, True, support, units, files
    )


def _uses_open_modules(settings: DriverSettings, machine: Machine, version: str) -> bool:
    old = [f"{card:#06x}" for card in machine.nvidia if card < TURING]
    new = [f"{card:#06x}" for card in machine.nvidia if card >= LAST_WITH_BOTH or card in GRACE_HOPPER]
    is_open = settings.modules == "open" if settings.modules else not old
    if old and version_key(version)[0] > LAST_FOR_OLD_CARDS:
        cause = f"Driver {version} does not drive the device {listed(old)}, which is older than Turing."
        fix = f"Set deploy.drivers.nvidia.version to {LAST_FOR_OLD_CARDS}, on a distribution that has it."
        raise refuse("driver-unsupported", cause, fix, permanent=True)
    if not is_open and version_key(version)[0] >= FIRST_ONLY_OPEN:
        cause = f"Driver {version} has no proprietary kernel modules."
        raise refuse("driver-unsupported", cause, "Remove deploy.drivers.nvidia.modules.", permanent=True)
    if unfit := old if is_open else new:
        kind = "open" if is_open else "proprietary"
        cause = f"NVIDIA's {kind} kernel modules do not drive the device {listed(unfit)}."
        fix = "Put these cards in separate hosts." if old and new else "Remove deploy.drivers.nvidia.modules."
        raise refuse("driver-unsupported", cause, fix, permanent=True)
    return is_open


def _amd(settings: DriverSettings, machine: Machine, distribution: str, release: str) -> Recipe:
    """Each release has a repository of its own."""
    if machine.arch != "x86_64":
        raise _unsupported(f"AMD has no driver for {machine.arch}")
    url, suite = f"{(settings.mirror or AMD_SITE).rstrip('/')}/{release}", ""
    if machine.family == "rhel":
        by_minor = distribution == "rhel9" and version_key(release)[0] < 31
        url += f"/el/{machine.release if by_minor else distribution[len('rhel') :]}/main/x86_64"
    else:
        url, suite = f"{url}/ubuntu", f"{AMD_SUITES[distribution]} main"
    return Recipe(
        "amd", release, url, suite, AMD_KEY, ["amdgpu-dkms", "amdgpu-dkms-firmware"], ["amdgpu-dkms*"]
    )


def _unsupported(cause: str) -> Refusal:
    fix = "Install its driver by hand, and deploy this host without deploy.drivers."
    return refuse("driver-unsupported", f"{cause}.", fix, permanent=True)


def upstream(version: str) -> str:
    """A package's version without its epoch and revision."""
    return version.rpartition(":")[2].partition("-")[0]


def choose(
    recipe: Recipe, offers: Mapping[str, Sequence[str]], installed: Mapping[str, str]
) -> tuple[str, dict[str, str]] | None:
    """The driver's version, and that of each package to pin. None where the repository lacks one.

    In lockstep it is the newest that all of `recipe.pinned` have, unless one that fits is installed.
    """
    version = recipe.version
    if recipe.lockstep:
        common = set.intersection(
            *({upstream(one) for one in offers.get(name, ())} for name in recipe.pinned)
        )
        fitting = sorted((one for one in common if is_of(one, version)), key=version_key)
        if not fitting:
            return None
        present = upstream(installed.get(recipe.pinned[0], ""))
        version = present if present in fitting else fitting[-1]
        offers = {name: [one for one in found if upstream(one) == version] for name, found in offers.items()}
    else:
        offers = {name: offers.get(name, ()) for name in recipe.pinned}
    chosen = {name: max(found, key=version_key) for name, found in offers.items() if found}
    return (version, chosen) if chosen.keys() >= set(recipe.pinned) else None
