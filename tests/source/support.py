"""A small project at an origin, and a host's build of it."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from flodl_modules.module_utils.base.processes import MARK
from flodl_modules.module_utils.source import Source, ensure_build, last_build

MAKEFILE = "out/train: main.c\n\tmkdir -p out\n\tcc main.c -o $@\n"


def c_program(word):
    return f'int puts(const char *); int main(void) {{ puts("{word}"); return 0; }}\n'


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def output_of(build, **env):
    search = {"LD_LIBRARY_PATH": ":".join(map(str, build.library_path))}
    command = [build.binary, *(build.args or ())]
    return subprocess.check_output(command, cwd=build.cwd, env=os.environ | search | env, text=True).strip()


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


class Shop:
    """Each build adds a line to the file `count`."""

    def __init__(self, root):
        self.root = Path(root)
        self.origin, self.folder = self.root / "the origin's", self.root / "a home" / "source"
        self.url = f"file://{self.origin}"
        self.write({"main.c": c_program("one"), "Makefile": MAKEFILE})

    def write(self, files):
        for name, text in files.items():
            (self.origin / name).parent.mkdir(parents=True, exist_ok=True)
            (self.origin / name).write_text(text)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=self.origin, text=True).strip()

    def tag(self, name, files=()):
        """Commit, and make that tag the source."""
        self.write(dict(files))
        self.git("-c", "init.defaultBranch=main", "init", "-q")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", name)
        self.git("tag", "-f", "-a", "-m", name, name)
        self.url = f"git+file://{self.origin}#{name}"

    def ensure(self, build="make", bin="out/train", cwd=None, *, env=None, **options):
        options = {"libtorch_env": {}, "libtorch_identity": "first", "check": False, **options}
        source = Source(self.url, cwd, f'echo >>"$SHOP/count"; {build}', bin)
        return ensure_build(self.folder, source, env={"SHOP": str(self.root), **(env or {})}, **options)

    @property
    def builds(self):
        count = self.root / "count"
        return len(count.read_text()) if count.exists() else 0

    @property
    def says(self):
        return output_of(last_build(self.folder))

    def commands(self):
        """The pids of what this shop's fetch or build has started."""
        return [pid for pid in _pids() if _has(pid, f"SHOP={self.root}\0", f"{MARK}=")]

    def job(self):
        """The pid of the detached process, which holds the lock, or None."""
        lock = (self.folder / "build.lock").resolve()
        for pid in set(_pids()) - {os.getpid()}:
            with contextlib.suppress(OSError):
                if any(handle.readlink() == lock for handle in Path(f"/proc/{pid}/fd").iterdir()):
                    return pid
        return None


def _pids():
    return [int(entry.name) for entry in Path("/proc").glob("[0-9]*")]


def _has(pid, *words):
    try:
        environment = Path(f"/proc/{pid}/environ").read_text(errors="replace")
    except OSError:
        return False
    return all(word in environment for word in words)
