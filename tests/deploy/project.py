"""A user's folder with a cluster file, and the commands that the user runs in it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

REPO = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def node(host, *, user=None, port=9100, **settings):
    ssh = f"{user}@{host}" if user else host
    return {"addr": f"{host}:{port}", "ssh": ssh, "ckpt_dir": "~/models", "precision": "f32", **settings}


class Project:
    def __init__(self, folder, cache, bed=None, programs=BIN):
        self.folder, self.bed, self.programs = Path(folder), bed, programs
        self.prefix = []
        self.file = self.folder / "fdl.cluster.yml"
        self.home = self.folder / "control"
        self.home.mkdir(parents=True)
        if cache:
            (self.home / "cache").symlink_to(cache)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")}
        self.env = {**inherited, "FLODL_HOME": str(self.home)}

    def write(self, model, nodes, *, pipeline=None, **deploy):
        if self.bed:
            deploy.setdefault("ssh_config", str(self.bed.ssh_config))
            deploy.setdefault("env", {"OMP_WAIT_POLICY": os.environ["OMP_WAIT_POLICY"]})
        content = {"pipeline": {"model": str(model), "nodes": nodes, **(pipeline or {})}}
        self.file.write_text(
            yaml.safe_dump(content | ({"deploy": deploy} if deploy else {}), allow_unicode=True)
        )

    def move_home(self, folder):
        """Ansible's folders stay: one has the modules' payloads, and one is short enough for sockets."""
        self.env.update(
            HOME=str(folder),
            ANSIBLE_LOCAL_TEMP=str(Path.home() / ".ansible/tmp"),
            ANSIBLE_SSH_CONTROL_PATH_DIR=str(Path.home() / ".ansible/cp"),
        )

    def give_up_root(self):
        """Run commands as nobody, keeping only the right to pass file modes, to reach our Python."""
        if os.geteuid() == 0:
            right = [
                "--securebits=+no_setuid_fixup",
                "--inh-caps=+dac_override",
                "--ambient-caps=+dac_override",
            ]
            self.prefix = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *right]
            self.env.update(HOME=str(self.folder), USER="nobody", LOGNAME="nobody")

    def start(self, program, *arguments, cwd=None, env=None):
        command = [*self.prefix, str(self.programs / program), *map(str, arguments)]
        return subprocess.Popen(
            self.bed.command(command) if self.bed else command,
            cwd=cwd or self.folder,
            env={**self.env, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, program, *arguments, expect=0, input="", **options):
        process = self.start(program, *arguments, **options)
        try:
            stdout, stderr = process.communicate(input, timeout=540)
        finally:
            process.kill()
        done = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
        done.output = stdout + stderr
        assert expect is None or done.returncode == expect, done.stdout[-4000:] + done.stderr[-4000:]
        assert "Traceback" not in done.output or expect != 0, done.output
        return done

    def cli(self, *arguments, **options):
        return self.run("fdl-deploy", *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def playbook(self, *arguments, **options):
        """`ansible-playbook deploy.yml` in the clone."""
        return self.run("ansible-playbook", "deploy.yml", "-i", self.file, *arguments, cwd=REPO, **options)

    def refused(self, *arguments, expect=1, **options):
        """Run `up`, which must fail. Returns the codes of its findings by host, and what it printed."""
        done = self.cli("up", "--json", *arguments, expect=expect, **options)
        rows = json.loads(done.stdout)["hosts"]
        codes = {
            row["host"]: [found["code"] for found in row["findings"]] for row in rows if "findings" in row
        }
        return codes, done.stderr

    def is_serving(self):
        return self.cli("status", expect=None).returncode == 0


def states(verdict):
    return {row["host"]: row["state"] for row in verdict["hosts"]}


def changes(playbook_run):
    """Each host's `changed=` in Ansible's recap."""
    recap = re.findall(r"^(\S+)\s+: ok=\d+\s+changed=(\d+)", playbook_run.stdout, re.MULTILINE)
    return {host: int(count) for host, count in recap}


def processes(host):
    """The pids of our agents and their services."""
    return host.run("pgrep -f 'app[.]pyz' | sort -n").stdout.split()


def our_files(host):
    return host.run("find /root /home /opt /srv /etc/systemd -iname '*flodl*' -o -name models").stdout.split()
