"""Test hosts, and a far one that has what floDl's hosts draw on: data, source, a mirror and the launcher."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import yaml

from flodl_modules.module_utils.system.programs import HEADERS
from tests.bed import Bed, Host
from tests.bed.process import wait_until
from tests.libtorch.archive import library, small_archive
from tests.probe.smi import install_smi
from tests.probe.support import REPOSITORY, smi_row

FILES = Path(__file__).parent / "files"
STAND_INS = [REPOSITORY / "tests/training" / name for name in ("launcher.py", "program/agent.h")]
TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"
BUILD = 'cc -o train train.c -I"$LIBTORCH_PATH/include" -L"$LIBTORCH_PATH/lib" -ltorch'
ANSWER = "42"  # what a program reports once it has called its libtorch
_NCCL = "int ncclGetVersion(int *version) { *version = 22705; return 0; }"
_ORIGIN = """set -e
mkdir data train; echo sample > data/a
cd train; cp /mnt/lab/train.c /mnt/lab/agent.h .; git init -q; git add .
git -c user.name=op -c user.email=op@example.org commit -qm one; git tag v1
"""
_MIRROR = """set -e
systemd-run -q --unit mirror -p StandardError=append:/run/requests python3 /mnt/lab/origin.py /mnt/lab/mirror
until ss -ltn | grep -q :8080; do sleep .1; done
"""


@dataclass(frozen=True)
class Lab:
    bed: Bed
    folder: Path
    archive: Path  # libtorch, as the mirror has it

    @property
    def hosts(self) -> list[Host]:
        return self.bed.hosts[:-1]

    @property
    def far(self) -> Host:
        return self.bed.hosts[-1]

    @property
    def mirror(self) -> str:
        return f"http://{self.far.name}:8080"

    @property
    def archive_path(self) -> str:
        return f"/{self.archive.parent.name}/{self.archive.name}"

    def cluster_file(self, name: str, hosts: Sequence[Host]) -> Path:
        far = self.far.name
        source = {"from": f"git+ssh://op@{far}/home/op/train#v1", "build": BUILD, "bin": "train"}
        window = {"token": TOKEN, "discovery": True, "min_rank_start": len(hosts)}
        content = {
            "cluster": {"controller": {"host": far, "path": "/srv", "join": window}, "workers": []},
            "join": {
                "ssh": {"target": far, "user": "op"},
                "libtorch": "auto",
                "source": source,
                "data_source": f"sshfs://op@{far}/home/op/data",
            },
            "deploy": {
                "name": name,
                "ssh_config": str(self.bed.ssh_config),
                "libtorch_mirror": self.mirror,
                "hosts": {host.name: {} for host in hosts},
            },
        }
        file = self.folder / name / "fdl.cluster.yml"
        file.parent.mkdir(exist_ok=True)
        file.write_text(yaml.safe_dump(content))
        return file

    def launch(self, token: str = TOKEN, address: str = "127.0.0.1") -> None:
        """Open a new window, in place of any that is open."""
        start = f"systemd-run -q --unit launcher python3 /mnt/lab/launcher.py 1337 {token} 1 {address}"
        self.far.run(f"systemctl stop launcher; {start}; until ss -ltn | grep -q :1337; do sleep .1; done")

    def seen(self) -> Any:
        """The launcher's members with their results, and its count of refusals."""
        return json.loads(self.far.run("curl -s http://127.0.0.1:1337/seen.json").stdout)

    def bytes_served(self) -> dict[str, int]:
        """How much of each file the mirror has sent so far, to anyone."""
        served: dict[str, int] = {}
        for path, count in re.findall(r"^sent (\S+) (\d+)$", self.far.run("cat /run/requests").stdout, re.M):
            served[unquote(path)] = served.get(unquote(path), 0) + int(count)
        return served

    def expect_prepared(self, hosts: Sequence[Host], data: str, prefix: str = "") -> None:
        """Each host reads the data, and the launcher has heard from a program that called libtorch."""

        def joined() -> bool:
            answers = {member["host"]: member["result"] for member in self.seen()["members"]}
            return all(answers.get(prefix + host.name) == ANSWER for host in hosts)

        wait_until(joined, "the hosts to join")
        for host in hosts:
            host.run(f"until grep -q sample {data}/a; do sleep .2; done")


def _give_gpu(host: Host) -> None:
    """Stand-ins for a card's tool, and for the toolkit's headers, which the program does not include."""
    install_smi(host, smi_row())
    host.run(
        f"mkdir -p /usr/local/include/crt && cd /usr/local/include && touch {' '.join(HEADERS['nvidia'])}"
    )


@contextmanager
def open_lab(count: int) -> Iterator[Lab]:
    with TemporaryDirectory(prefix="converge-") as scratch:
        shown = Path(scratch, "shown")
        nccl = {"libtorch/lib/libnccl.so.2": library(_NCCL)}
        archive = small_archive(shown / "mirror", "cu128", padding=2_000_000, files=nccl)
        for file in (FILES / "train.c", FILES / "origin.py", *STAND_INS):
            shutil.copy(file, shown)
        with Bed(count + 1, binds={"/mnt/lab": shown}) as bed:
            lab = Lab(bed, Path(scratch), archive)
            lab.far.run(_ORIGIN, user="op")
            lab.far.run(_MIRROR)
            lab.launch()
            for host in lab.hosts:
                _give_gpu(host)
            yield lab
