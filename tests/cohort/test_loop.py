"""`run` and `cancel` on a cluster of real processes. The tests share it, in this order."""

import functools
import json
import os
import signal
import subprocess
import sys
import zipfile

import pytest

from flodl_deploy.cli.submit import releases_of, submit, why_deploy
from flodl_deploy.config import load_cluster
from flodl_deploy.supply.source_folder import choose_files, write_archive
from flodl_deploy.workloads.torch import manifest_for, script_key, script_origin
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import fingerprint
from flodl_modules.module_utils.install.release import activate, ensure_release, release_name
from flodl_modules.module_utils.script.prepare import Preparation, given_script
from flodl_modules.module_utils.script.record import Record, ScriptStore
from flodl_modules.module_utils.source.order import Folder, Order, Origin, Source
from tests.control.test_source_folder import write
from tests.runtime.rig import BYTECODE, until

from .rig import TOKEN, Rig

pytestmark = pytest.mark.slow
TRAIN = """
import os, pathlib, sys, time
from {package} import settings
pathlib.Path(f"out-{{settings.LR}}.txt").write_text("written")
print("lr", settings.LR, sys.argv[1:], os.path.exists(".env"), flush=True)
if "wait" in sys.argv:
    time.sleep(600)
sys.exit(7 if "fail" in sys.argv else 0)
"""


class Lab(Rig):
    """Its hosts are as `up` leaves them. No ssh can leave this machine."""

    def __init__(self, folder, hosts, join):
        write(folder, {"ssh_config": "ProxyCommand false\n"})
        window, deploy = {"start": "manual"}, {"max_tries": 1, "ssh_config": "ssh_config"}
        super().__init__(folder, TRAIN.format(package="lab"), hosts, window=window, join=join, **deploy)
        self.hosts = [self._start(self.cluster, self.cluster.host(name), TOKEN) for name in hosts]
        self.env = {**os.environ, **BYTECODE, "FLODL_HOME": str(folder / "control")}

    def _install(self, layout, cluster, host, token, builds):
        write(layout.incoming, {"token": token})
        manifest = manifest_for(cluster, host, fingerprint(token))
        ensure_release(layout, service_account(None), manifest, {"token": "token"}, check=False)
        if host.join:
            layout.envs.mkdir()
            (layout.envs / "ours").symlink_to(sys.prefix)
            preparation = self._received(ScriptStore(layout), cluster, host)
            preparation.install(Record(preparation.look(check=False), {"cpu": "ours"}))
        activate(layout, release_name(manifest))
        (service,) = manifest["services"].items()
        return service

    def _received(self, store, cluster, host):
        if host.join.bin:
            return Preparation(store, script_key(cluster, host), self.script, {}, 120)
        with (self.folder / "source.zip").open("w+b") as stream:
            sent = digest(write_archive(stream, choose_files(cluster, host)))
            source = Source(**script_origin(host)["source"])
            order = Order(Folder(store.root), source, Origin(source.from_), {}, "", (), {}, 120, None)
            preparation = Preparation(store, script_key(cluster, host), order, {}, 120, sent=sent)
            preparation.receive(zipfile.ZipFile(stream))
        return preparation

    def start(self, *words):
        command = [sys.executable, "-m", "flodl_deploy", *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # A test runner in the background may ignore SIGINT, which its children would inherit.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, preexec_fn=heed, **pipes)

    def command(self, *words, expect=0):
        with self.start(*words) as process:
            try:
                output, errors = process.communicate(timeout=300)
            finally:
                process.kill()
        assert process.returncode == expect and "Deploying first" not in errors, output + errors
        return output, errors


def sent(folder, hosts, script, package):
    files = {"lab/train.py": TRAIN.format(package=package), "lab/settings.py": "LR = 1", ".env": "KEY=1"}
    write(folder / "src", files)
    return Lab(folder, hosts, {"bin": None, "source": {"from": "./src", "bin": script}, "args": ["usual"]})


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with sent(tmp_path_factory.mktemp("loop"), "ab", "lab.train", ".") as lab:
        lab.state(joined_hosts=2)
        yield lab


def test_an_edit_and_arguments_reach_a_module_and_its_exit_code_comes_back(lab):
    write(lab.folder / "src", {"lab/settings.py": "LR = 2"})

    output, errors = lab.command("run", "--", "fail", "--json", "{{ a b }}", expect=7)

    assert "lr 2 ['fail', '--json', '{{ a b }}'] False" in output
    assert "may hold secrets: .env" in errors and "Run 1: failed, exit 7" in errors


def test_a_script_that_does_not_compile_begins_no_run(lab):
    script = lab.folder / "src/lab/train.py"
    good = script.read_text()
    script.write_text("def (")
    errors = lab.command("run", expect=2)[1]
    script.write_text(good)
    assert "[bad-script]" in errors and lab.state(joined_hosts=2)["run"] == 1


def test_new_requirements_or_settings_need_a_deploy(lab, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", lab.env["FLODL_HOME"])
    cluster, requirements = lab.cluster, lab.folder / "src/requirements.txt"
    requirements.write_text("tqdm")
    with pytest.raises(Refusal, match=r"requirements have changed. \[needs-deploy"):
        submit(cluster, choose_files(cluster, cluster.host("a")), None, releases=releases_of(cluster))
    requirements.unlink()
    other = lab.file.with_name("other.yml")
    other.write_text(lab.file.read_text().replace("usual", "other"))
    with pytest.raises(Refusal, match="settings are not those of"):
        submit(cluster, None, None, releases=releases_of(load_cluster(other)))
    other.write_text(lab.file.read_text().replace("max_tries: 1", "max_tries: 2"))
    assert "settings" in why_deploy(cluster, lab.state(), releases_of(load_cluster(other)))


def test_ctrl_c_and_a_second_run_leave_a_run_under_way(lab):
    write(lab.folder / "src", {"lab/settings.py": "LR = 3"})
    with lab.start("run", "--", "wait") as process:
        for _ in lab.hosts:
            assert any("lr 3 ['wait']" in line for line in process.stdout), process.stderr.read()
        process.send_signal(signal.SIGINT)
        assert "Run 2 goes on" in process.communicate(timeout=120)[1] and process.returncode == 130

    assert "[run-under-way]" in lab.command("run", expect=1)[1]
    errors = lab.command("start", "--again", expect=1)[1]
    assert "Run 2 is still training" in errors and "`fdl-deploy cancel`" in errors
    assert (lab.state()["phase"], lab.state()["run"]) == ("training", 2)


def test_replace_cancels_it_and_no_output_is_lost(lab):
    write(lab.folder / "src", {"lab/settings.py": "LR = 4", "out-3.txt": "sent"})

    output, _ = lab.command("run", "--replace")

    assert output.count("lr 4 ['usual']") == output.count("Set aside") == 2
    runs = [(run["outcome"], run["exit"], run["args"]) for run in lab.state()["history"][1:]]
    assert runs == [("cancelled", 143, ["wait"]), ("done", 0, ["usual"])]
    for layout in (host.layout for host in lab.hosts):
        assert (ScriptStore(layout).run / "out-3.txt").read_text() == "sent"
        assert [file.read_text() for file in layout.saved.rglob("out-3.txt")] == ["written"]
    assert json.loads(lab.command("cancel", "--json")[0]) == {"run": 3, "cancelled": False}


def test_a_script_in_a_package_imports_it_and_a_cancel_ends_the_command_that_follows(tmp_path):
    with sent(tmp_path, "a", "lab/train.py", "lab") as lab:
        lab.state(joined_hosts=1)
        with lab.start("run", "--", "wait") as process:
            assert any("lr 1" in line for line in process.stdout), process.stderr.read()
            assert lab.command("cancel")[0] == "Run 1 is cancelled.\n"
            assert "Run 1: cancelled" in process.communicate(timeout=120)[1] and process.returncode == 143
        assert "run 1 was cancelled" in lab.command("status")[0]
        assert (ScriptStore(lab.hosts[0].layout).run / "out-1.txt").exists()


def test_a_script_that_the_hosts_have_gets_the_arguments(tmp_path):
    write(tmp_path, {"lab/settings.py": "LR = 5"})
    with Lab(tmp_path, "a", {}) as lab:
        lab.state(joined_hosts=1)
        assert json.loads(lab.command("run", "--detach", "--json", "--", "x")[0]) == {"run": 1}
        until(lambda: lab.state()["phase"] == "done", 180)
        assert "lr 5 ['x']" in lab.command("logs")[0]
        assert lab.state()["history"][0]["source"].endswith(given_script(lab.script).signature[:8])
