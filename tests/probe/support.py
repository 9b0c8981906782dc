"""A made-up machine for the probe to look at, and helpers to read reports."""

import atexit
import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jsonschema

from flodl_modules.module_utils.probe.survey import survey
from tests.libtorch.archive import real_libtorch
from tests.runtime.tiny import make_tiny_model

from .smi import card_of, install_smi, smi_script

REPOSITORY = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
VALIDATOR = jsonschema.Draft202012Validator(
    json.loads((REPOSITORY / "schemas/probe.schema.json").read_text())
)
GIB = 1 << 30

CU126 = "5.0 5.2 6.0 6.1 7.0 7.5 8.0 8.6 8.9 9.0"
CU128 = "7.0 7.5 8.0 8.6 8.9 9.0 12.0"
ROCM = "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201"


def checked(report):
    """Every report that a test sees obeys the schema."""
    VALIDATOR.validate(json.loads(json.dumps(report)))
    return report


def codes(report, severity="error"):
    return [finding["code"] for finding in report["findings"] if finding["severity"] == severity]


def told(report, code):
    """The cause and the fix of the findings with this code."""
    texts = [f"{one['cause']} {one['fix']}" for one in report["findings"] if one["code"] == code]
    assert texts, f"no {code} among {report['findings']}"
    return " ".join(texts)


def offered(report):
    return [gpu["index"] for gpu in report["gpus"] if gpu["offered"]]


def smi_row(index=0, name="NVIDIA L4", cap="8.9", total=23034, driver="570.86.15", uuid=None, free=22000):
    uuid = uuid or f"GPU-{index}0000000-5d1c-4a53-8c0e-7d2b6f1e9a44"
    return f"{index}, {name}, {cap}, {total}, {driver}, {uuid}, {free}"


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def compile_nccl(path, code):
    return compile_library(path, f"int ncclGetVersion(int *version) {{ *version = {code}; return 0; }}")


def command_env(**more):
    """For the command line and Ansible, with none of the developer's own GPU or floDl settings."""
    kept = {name: os.environ[name] for name in ("HOME", "LANG", "TMPDIR", "PYTHONPATH") if name in os.environ}
    return {**kept, "PATH": f"{BIN}:/usr/bin:/bin", **more}


class Machine:
    """A folder with its own proc, sys and dev, and a PATH on which tools can be stood in for."""

    def __init__(self, root):
        self.root = root
        self.home = root / "home"
        self.env = {"PATH": str(root / "bin")}  # a real nvidia-smi stays out of sight
        self.ram(32 * GIB)

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def ram(self, total, available=None):
        self.write(
            "proc/meminfo", f"MemTotal: {total >> 10} kB\nMemAvailable: {(available or total) >> 10} kB\n"
        )

    def tool(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def nvidia(self, *rows, status=0):
        """Well cards by their rows. Anything else is printed as it is, whatever is asked."""
        if status == 0 and all(row.count(", ") > 3 for row in rows):
            self.cards(*map(card_of, rows))
        else:
            self.tool("nvidia-smi", f"printf '%s\\n' {shlex.join(rows)}; exit {status}")

    def cards(self, *cards):
        self.tool("nvidia-smi", smi_script(*cards))

    def card_on_bus(self, vendor):
        self.write("sys/bus/pci/devices/0000:01:00.0/vendor", f"{vendor}\n")
        self.write("sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")

    def kfd_node(self, number, version, size=24 * GIB, more=""):
        node = f"sys/class/kfd/kfd/topology/nodes/{number}"
        own = "simd_count 96\nvendor_id 4098" if version else "cpu_cores_count 16\nsimd_count 0\nvendor_id 0"
        self.write(f"{node}/properties", f"{own}\ngfx_target_version {version}\n{more}\n")
        self.write(f"{node}/mem_banks/0/properties", f"heap_type {int(version > 0)}\nsize_in_bytes {size}\n")
        self.write("dev/kfd")
        self.write("opt/rocm/lib/libhsa-runtime64.so.1")

    def libtorch(self, name="cpu", archs="cpu", cuda="none"):
        """The real CPU library under a variant's name and list of archs."""
        folder = self.home / "libtorch/precompiled" / name
        folder.mkdir(parents=True)
        (folder / "lib").symlink_to(real_libtorch() / "lib")
        (folder / ".arch").write_text(f"cuda={cuda}\ntorch=2.10.0\n" + (f"archs={archs}\n" if archs else ""))
        (self.home / "libtorch/.active").write_text(f"precompiled/{name}\n")
        return folder

    def probe(self, env=None, **request):
        """By floDl's rules, less those that a test must ask for: the data path, NCCL and headers."""
        quiet = {"skip_mount": True, "docker": "dev", "headers": None}
        place = {"root": str(self.root), "home": str(self.home), "env": {**self.env, **(env or {})}}
        return checked(survey({**quiet, **place, **request}))

    def probe_nodes(self, *devices, env=None, **request):
        nodes = {f"h:{9100 + number}": [device] for number, device in enumerate(devices)}
        return self.probe(env, training=False, node_devices=nodes, **request)


@functools.cache
def tiny_model():
    folder = tempfile.mkdtemp(prefix="flodl-tiny-")
    atexit.register(shutil.rmtree, folder)
    return make_tiny_model(folder)


def pipeline_file(folder, bed, names, *, user="op", **deploy):
    nodes = [{"addr": f"{name}:9100", "ssh": f"{user}@{name}", "ckpt_dir": "~/model"} for name in names]
    content = {"pipeline": {"model": str(tiny_model()), "nodes": nodes}}
    return _cluster_file(folder, content | {"deploy": {"ssh_config": str(bed.ssh_config), **deploy}})


def workers_file(folder, bed, workers, **deploy):
    """floDl's listed workers, each with a GPU and the project that `give_project` makes.

    The launcher's machine, `ctl`, is the control node.
    """
    common = {"local_devices": "all", "nccl_socket_ifname": "eth0", "path": "/srv/project"}
    common["ssh"] = {"identity_file": str(bed.key)}
    cluster = {
        "controller": {"host": "ctl", "path": "/srv/project"},
        "workers": [{"host": name, **common, **own} for name, own in workers.items()],
    }
    return _cluster_file(
        folder, {"cluster": cluster, "deploy": {"ssh_config": str(bed.ssh_config), **deploy}}
    )


def _cluster_file(folder, content):
    file = folder / "fdl.cluster.yml"
    file.write_text(json.dumps(content, indent=1))
    return file


def give_launcher(bed, name):
    """Root on this host may log in to all others, as a launcher must."""
    bed[name].write("/root/.ssh/id_ed25519", bed.key.read_text(), 0o600)


def give_fdl(host, path):
    """What a worker needs where it does not share the controller's checkout."""
    host.write("/usr/local/bin/fdl", "#!/bin/sh\n", 0o755)
    host.write(f"{path}/fdl.yml", "")


def give_project(host):
    """A host of a bed that binds `real_libtorch` at /opt/torch gets a GPU and a libtorch that covers it."""
    install_smi(host, smi_row())
    give_fdl(host, "/srv/project")
    host.write("/srv/project/libtorch/.active", "precompiled/cu128\n")
    host.write("/srv/project/libtorch/precompiled/cu128/.arch", f"cuda=12.8\ntorch=2.10.0\narchs={CU128}\n")
    host.run("ln -sfn /opt/torch/lib /srv/project/libtorch/precompiled/cu128/lib")


def mount_sshfs(host, point, options="ro"):
    """A real sshfs of the host's own /srv/export, by root. Returns its process id."""
    host.write("/usr/local/bin/serve", "#!/bin/sh\nexec /usr/lib/openssh/sftp-server\n", 0o755)
    unit = "mount" + point.replace("/", "-")
    host.run(
        f"mkdir -p {point} && "
        f"systemd-run -q --unit {unit} sshfs -f -o ssh_command=serve,{options} x:/srv/export {point} && "
        f"until grep -q ' {point} ' /proc/mounts; do sleep .05; done"
    )
    return int(host.run(f"systemctl show -P MainPID {unit}").stdout)


def block(host, rule):
    host.run(f"nft 'table inet filter {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}'")


def probe_bed(bed, file, *arguments, **env):
    """The reports by host. The exit code must agree with them."""
    done = bed.run(
        [BIN / "fdl-deploy", "probe", "--json", "-f", file, *arguments],
        env=command_env(FLODL_HOME=str(file.parent / "control"), **env),
        cwd=file.parent,
    )
    assert done.stdout, done.stderr
    result = checked(json.loads(done.stdout))
    assert done.returncode == (0 if all(host["ready"] for host in result["hosts"]) else 1)
    assert result["hosts_red"] == sum(not host["ready"] for host in result["hosts"])
    return {host["host"]: host for host in result["hosts"]}


def errors_by_host(reports):
    return {name: codes(report) for name, report in reports.items() if not report["ready"]}
