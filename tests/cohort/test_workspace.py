"""Which of a script's files a host is compared by, and what a run's pin keeps."""

import sys
from dataclasses import asdict

import pytest

from flodl_modules.module_utils.agent.job import drop_pin, prepare_job
from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import write_json
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.deploy.services import end_run, has_edit, pin_unnamed_run
from flodl_modules.module_utils.install.release import activate, ensure_release, release_name
from flodl_modules.module_utils.script.prepare import Preparation
from flodl_modules.module_utils.script.record import Record, ScriptStore
from flodl_modules.module_utils.script.workspace import imported_by, sources_in
from flodl_modules.module_utils.source.order import Folder, Order, Origin, Source
from flodl_modules.module_utils.versions.pin import UNNAMED_RUN, Pin, is_outdated
from flodl_runtime.training.membership import differences
from flodl_runtime.training.messages import HostHello

from .test_coordinator import hello

RECIPE = Recipe("a", "127.0.0.1", 1, libtorch="cpu")
FILES = {"train.py": "import helper", "helper.py": "1", "config.yaml": "lr: 1", "best.pt": "initial"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Host:
    """One to which a folder is deployed as `join.source`, with a build whose output differs by host."""

    def __init__(self, folder, name):
        self.project, self.layout = folder / name, Layout(folder / "clusters/lab/hosts" / name)
        self.shelf = ScriptStore(self.layout)

    def deploy(self, files, environment="script-1", *, first_release=False, **env):
        write(self.project, files)
        python = self.shelf.python(environment)
        python.parent.mkdir(parents=True, exist_ok=True)
        if not python.exists():
            python.symlink_to(sys.executable)
        source = Source(f"file://{self.project}", None, "pwd > made.so", "train.py")
        order = Order(Folder(self.shelf.root), source, Origin.parse(source.from_), {}, "", (), {}, 60, None)
        preparation = Preparation(self.shelf, "key", order, {}, 60)
        preparation.install(Record(preparation.look(check=False), {"cpu": environment}))
        settings = {"recipe": asdict(RECIPE), "script": "key", "checkpoint_path": None}
        join = {"env": env, "settings": settings | ({} if first_release else {"shared": "x"})}
        manifest = {
            "cluster": "lab",
            "environment": None,
            "python": sys.executable,
            "services": {"join": join},
        }
        self.release = release_name(manifest)
        ensure_release(self.layout, service_account(None), manifest, {}, check=False)
        pin_unnamed_run(self.layout)
        activate(self.layout, self.release)
        return self

    def job(self):
        return prepare_job(self.layout, self.release, RECIPE, Pin.read(self.layout))


def differ(one, other):
    first, second = one.job(), other.job()
    node = HostHello.from_json(hello("a", signature=first.signature))
    return differences(node, first.listing, second.signature, second.listing)


@pytest.fixture
def pair(tmp_path):
    return [Host(tmp_path, name).deploy(FILES) for name in "ab"]


def test_what_a_run_writes_bytecode_and_git_split_no_cohort(pair):
    a, b = pair
    a.job().pin("run")
    outputs = ("best.pt", "config.yaml", "out/helper.py", "__pycache__/helper.pyc", ".git/HEAD")
    write(a.shelf.run, dict.fromkeys(outputs, "written"))
    drop_pin(a.layout)
    assert differ(a, b) == []


def test_a_file_edited_by_hand_is_named_and_a_module_restored(pair):
    a, b = pair
    assert differ(a, b) == []
    write(a.shelf.run, {"helper.py": "2", "config.yaml": "lr: 2"})
    assert differ(a, b) == ["config.yaml"]
    assert (a.shelf.run / "helper.py").read_text() == "1"
    assert [file.read_text() for file in a.layout.saved.rglob("helper.py")] == ["2"]


def test_hosts_with_another_module_are_told_which(pair):
    a, b = pair
    assert "helper.py" in differ(a, b.deploy({"helper.py": "2"}))


def test_a_pinned_version_outlasts_deploys_and_their_pruning(tmp_path, monkeypatch):
    host = Host(tmp_path, "a").deploy(FILES, LR="1")
    monkeypatch.setenv("LR", "1")
    first = host.job()
    first.pin("run")
    assert not is_outdated(host.layout)

    for number in "23":
        host.deploy({"helper.py": number}, f"script-{number}", LR=number, NEW="1", GLOO_SOCKET_IFNAME="wg")
    for name, value in {"LR": "3", "NEW": "1", "GLOO_SOCKET_IFNAME": "wg"}.items():
        monkeypatch.setenv(name, value)
    (host.shelf.run / "helper.py").unlink()
    job = host.job()

    assert (job.signature, (host.shelf.run / "helper.py").read_text()) == (first.signature, "1")
    assert job.offer.python == first.offer.python and job.offer.python.exists()
    assert [job.environ.get(name) for name in ("LR", "NEW", "GLOO_SOCKET_IFNAME")] == ["1", None, "wg"]
    assert has_edit(host.layout, host.release)
    end_run(host.layout)
    assert Pin.read(host.layout).ended and not has_edit(host.layout, host.release)


def test_an_upgrade_pins_the_run_of_an_agent_that_writes_no_pin(tmp_path):
    host = Host(tmp_path, "a").deploy(FILES, first_release=True, LR="1")
    news = {"phase": "training", "release": host.release, "script": host.job().recorded.script.signature}
    write_json(host.layout.service_file("join", "progress"), news)
    host.deploy({}, LR="2")
    assert Pin.read(host.layout).run == UNNAMED_RUN
    assert host.job().environ["LR"] == "1" and is_outdated(host.layout)


def test_the_program_in_a_users_folder_is_told_from_what_lies_around_it(tmp_path):
    program = {"train.py": "from nets import (\n  deep,\n)\nif True: import util", "util.py": "import more"}
    program |= dict.fromkeys(("nets/__init__.py", "nets/deep.py", "more.py"), "")
    others = dict.fromkeys(("eval.py", "conf/a.yaml"), "")
    ignored = ("venv/pyvenv.cfg", "venv/x.py", ".git/x.py", "best.pt", "runs/a.json")
    write(
        tmp_path,
        {**program, **others, **dict.fromkeys([*ignored, *(f"set/{n}.json" for n in range(300))], "")},
    )
    (tmp_path / "nets/nets").symlink_to(tmp_path)
    assert sorted(imported_by(tmp_path / "train.py")) == sorted(program)
    assert sorted(sources_in(tmp_path, {tmp_path / "runs"})) == sorted([*program, *others])
