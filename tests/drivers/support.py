"""Signed repositories of small packages in the vendors' layouts, and test hosts that seem to have cards.

apt, dnf, their signatures and systemd are real. What would touch the kernel is stood in for.
"""

import os
import subprocess
from pathlib import Path

KERNELS = {"apt": "6.1.0-1-amd64", "dnf": "5.14.0-1.el9.x86_64"}
# The fabric manager of the newest 580 is not out yet, so a host that needs one must take the one before.
NVIDIA = ("580.65.06", "580.95.05", "580.105.08", "595.71.05")
WITHOUT_FABRIC_MANAGER = "580.105.08"
PROPRIETARY = {
    "nvidia-kernel-open-dkms": "nvidia-kernel-dkms",
    "kmod-nvidia-open-dkms": "kmod-nvidia-latest-dkms",
}
CONFLICTS = {name: f"Conflicts: {other}\n" for other, name in PROPRIETARY.items()}
UNIT = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=test -d /sys/module/nvidia\n"
STAND_INS = {
    "modinfo": 'cat "/lib/modules/$2/updates/$5.version"',
    "dkms": 'test -e "/usr/src/headers-$3" && cp /usr/src/*.version "/lib/modules/$3/updates"',
    "modprobe": (
        "test ! -d /sys/module/nouveau -o $1 != nvidia || exit 1; test -d /sys/module/$1 && exit\n"
        "version=$(cat /lib/modules/*/updates/$1.version) || exit 1\n"
        "mkdir /sys/module/$1; echo $version >/sys/module/$1/version"
    ),
    "boot-cards": (
        "mkdir /run/modules; mount --bind /run/modules /sys/module\n"
        "mount --bind /srv/pci /sys/bus/pci/devices; mount --bind /srv/firmware /sys/firmware\n"
        "modprobe amdgpu; modprobe nvidia || test ! -e /srv/nouveau || mkdir /sys/module/nouveau"
    ),
}
BOOT = """\
[Unit]
Before=ssh.service nvidia-persistenced.service nvidia-fabricmanager.service
[Service]
Type=oneshot
ExecStart=/usr/local/sbin/boot-cards
[Install]
WantedBy=multi-user.target
"""
DISTRIBUTIONS = {
    "apt": (
        "rm -rf /etc/apt/sources.list.d/* /var/lib/apt/lists/* /var/lib/dpkg/triggers/File\n"
        "echo 'deb [trusted=yes] file:/srv/mirror/base ./' >/etc/apt/sources.list\n"
        "rm /etc/os-release; printf 'ID=debian\\nVERSION_ID=\"12\"\\n' >/etc/os-release"
    ),
    "dnf": (
        "rm -f /etc/dnf/plugins/local.conf\n"  # Debian turns on a plugin that RHEL does not install
        "mkdir -p /etc/yum.repos.d; echo 9 >/etc/dnf/vars/releasever\n"
        "printf '[base]\\nbaseurl=file:///srv/mirror/base\\ngpgcheck=0\\n' >/etc/yum.repos.d/base.repo\n"
        "echo 'theirs-0:1-1.*' >/etc/dnf/plugins/versionlock.list; rm /etc/os-release\n"
        'printf \'ID="rocky"\\nID_LIKE="rhel centos fedora"\\nVERSION_ID="9.6"\\n\' >/etc/os-release'
    ),
}


def pci_device(number, vendor, device, kind="0x030200"):
    """Its files, by their paths below the bus's folder."""
    values = {"vendor": vendor, "device": device, "class": kind}
    return {f"0000:{number:02x}:00.0/{name}": f"{value}\n" for name, value in values.items()}


H100, NVSWITCH, MI300X = (
    ("0x10de", "0x2330"),
    ("0x10de", "0x22a3", "0x068000"),
    ("0x1002", "0x74a1", "0x120000"),
)


def give_cards(host, manager, *devices, nouveau=False):
    for number, device in enumerate(devices):
        for path, text in pci_device(number, *device).items():
            host.write(f"/srv/pci/{path}", text)
    for name, script in STAND_INS.items():
        host.write(f"/usr/local/sbin/{name}", f"#!/bin/sh\n{script}\n", 0o755)
    host.write("/etc/systemd/system/boot-cards.service", BOOT)
    host.run(
        f"set -e; {DISTRIBUTIONS[manager]}\n"
        "rm -rf /lib/modules\n"
        f"mkdir -p /srv/firmware/efi/efivars /lib/modules/{KERNELS[manager]}/{{kernel,updates}}\n"
        f"{'touch /srv/nouveau;' * nouveau} systemctl enable -q --now boot-cards"
    )


def nvidia_packages(version, module):
    """Each package's name, with the name of one that it needs in the same version, and its files."""
    units = {
        name: {f"usr/lib/systemd/system/{name}.service": UNIT}
        for name in ("nvidia-persistenced", "nvidia-fabricmanager")
    }
    packages = {
        "nvidia-driver-cuda": ("libnvidia-ml", {}),
        "libnvidia-ml": (None, {}),
        module: (None, {"usr/src/nvidia.version": version}),
        **{name: (None, files) for name, files in units.items()},
    }
    if version == NVIDIA[-1]:
        packages[PROPRIETARY[module]] = packages[module]
    if version == WITHOUT_FABRIC_MANAGER:
        del packages["nvidia-fabricmanager"]
    return packages


class Mirror:
    """`key` signs all but the distribution's own repository, and `other_key` signs nothing."""

    def __init__(self, scratch):
        self.scratch, self.root = Path(scratch), Path(scratch, "mirror")
        (self.scratch / "gnupg").mkdir(mode=0o700)
        try:
            self.key, self.other_key = map(self._make_key, ("vendor", "other"))
            self._fill()
        finally:
            self._run("gpgconf --kill all")

    def _run(self, script, cwd=None):
        env = {**os.environ, "GNUPGHOME": str(self.scratch / "gnupg"), "HOME": str(self.scratch)}
        done = subprocess.run(["bash", "-ec", f"umask 022; {script}"], cwd=cwd, env=env, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def _make_key(self, name):
        key = self.scratch / f"{name}.asc"
        self._run(f"gpg --batch --passphrase '' --quick-gen-key {name} rsa2048 sign never")
        self._run(f"gpg --armor --export {name} >{key}")
        return key

    def _fill(self):
        debs, rpms, base = (
            self.root / name for name in ("nvidia/debian12/x86_64", "nvidia/rhel9/x86_64", "base")
        )
        for version in NVIDIA:
            self._debs(debs, version, nvidia_packages(version, "nvidia-kernel-open-dkms"))
            self._rpms(rpms, version, nvidia_packages(version, "kmod-nvidia-open-dkms"))
        amd_debs, amd_rpms = self.root / "amd/31.60/ubuntu", self.root / "amd/31.60/el/9/main/x86_64"
        amd = {"amdgpu-dkms": (None, {"usr/src/amdgpu.version": "7.1.9"}), "amdgpu-dkms-firmware": (None, {})}
        self._debs(amd_debs / "pool", "1:7.1.9.31600000", amd)
        self._rpms(amd_rpms, "7.1.9", amd)
        headers = {manager: (None, {f"usr/src/headers-{kernel}": ""}) for manager, kernel in KERNELS.items()}
        self._debs(base, "1", {f"linux-headers-{KERNELS['apt']}": headers["apt"]})
        self._debs(base, "2:9", {"amdgpu-dkms": (None, {})})  # an upgrade that the pin must hold off
        empty = dict.fromkeys(("kernel-devel-matched", "python3-dnf-plugin-versionlock"), (None, {}))
        self._rpms(base, "5.14.0", {"kernel-devel": headers["dnf"], **empty})
        self._rpms(base, "5.14.1", {"kernel-devel-matched": (None, {})})  # of a kernel that does not run
        self._run("dpkg-scanpackages . >Packages; createrepo_c -q .", base)
        self._index(debs, ".", "Packages")
        self._index(amd_debs, "dists/jammy", "main/binary-amd64/Packages")
        for folder in (rpms, amd_rpms):
            self._run(
                "rpmsign -D '_gpg_name vendor' -D '__gpg /usr/bin/gpg' --addsign *.rpm; createrepo_c -q .",
                folder,
            )
        self._run("chmod -R a+rX .", self.root)

    def _index(self, folder, suite, index):
        self._run(
            f"mkdir -p $(dirname {suite}/{index}); dpkg-scanpackages -m . >{suite}/{index}; cd {suite}\n"
            f"printf 'Date: %s\\nSHA256:\\n %s %s {index}\\n' \"$(date -Rud yesterday)\" "
            f"$(sha256sum {index} | cut -c-64) $(stat -c %s {index}) | gpg -u vendor --clearsign >InRelease",
            folder,
        )

    def _debs(self, folder, version, packages):
        folder.mkdir(parents=True, exist_ok=True)
        for name, (needs, files) in packages.items():
            tree = self.scratch / "deb" / f"{name}-{version}"
            control = (
                f"Package: {name}\nVersion: {version}-1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
            )
            control += f"Depends: {needs} (= {version}-1)\n" if needs else ""
            control += CONFLICTS.get(name, "")
            for path, text in {"DEBIAN/control": control, **files}.items():
                (tree / path).parent.mkdir(parents=True, exist_ok=True)
                (tree / path).write_text(text)
            self._run(f"chmod -R u=rwX,go=rX {tree}; dpkg-deb -Znone --build {tree} .", folder)

    def _rpms(self, folder, version, packages):
        folder.mkdir(parents=True, exist_ok=True)
        head = f"Name: all\nVersion: {version}\nRelease: 1.el9\nSummary: x\nLicense: x\n%description\n"
        parts, install = "", "%install\n"
        for name, (needs, files) in packages.items():
            parts += f"%package -n {name}\nSummary: x\n" + f"Requires: {needs} = {version}\n" * bool(needs)
            parts += CONFLICTS.get(name, "")
            parts += f"%description -n {name}\n%files -n {name}\n" + "".join(f"/{path}\n" for path in files)
            for path, text in files.items():
                install += f"install -Dm644 /dev/stdin %{{buildroot}}/{path} <<'END'\n{text}\nEND\n"
        (self.scratch / "all.spec").write_text(head + install + parts)
        names = "-D '_rpmfilename %%{NAME}-%%{VERSION}.rpm' -D '__os_install_post %{nil}'"
        self._run(f"rpmbuild --quiet -bb --nodeps -D '_rpmdir {folder}' {names} all.spec", self.scratch)
