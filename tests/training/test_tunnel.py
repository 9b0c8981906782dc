import fcntl
import os
import sys

import pytest

from flodl_modules.module_utils.access.relay import ask
from flodl_modules.module_utils.agent import tunnel
from flodl_modules.module_utils.agent.launcher import launcher_state
from flodl_modules.module_utils.agent.recipe import Place, Recipe
from flodl_modules.module_utils.base.findings import Refusal

from .test_join import script

SSH = f"""#!{sys.executable} -IS
import os, pathlib, socket, sys
pathlib.Path(sys.argv[0]).with_name("pid").write_text(str(os.getpid()))
server = socket.create_server(("127.0.0.1", int(sys.argv[sys.argv.index("-L") + 1].split(":")[1])))
while True:
    with server.accept()[0] as stream:
        if stream.recv(999).startswith(b"END"):
            sys.exit("Connection closed by remote host.")
        os.write(2, b"channel 2: open failed: connect failed: Connection refused\\n")
"""


def test_a_tunnels_folder_survives_a_sweep_before_and_after_it_is_locked(monkeypatch):
    flock = fcntl.flock

    def swept_first(handle, operation):
        if operation == fcntl.LOCK_EX:
            tunnel.remove_stale_sockets()
        flock(handle, operation)

    monkeypatch.setattr(fcntl, "flock", swept_first)
    with tunnel._socket_folder() as folder:
        tunnel.remove_stale_sockets()
        assert os.path.isdir(folder)
    assert not os.path.exists(folder)


def test_what_ssh_says_last_is_readable_after_many_looks(tmp_path, monkeypatch):
    """This ssh writes a line for each connection, as the real one does with no launcher behind it."""
    script(tmp_path / "ssh", SSH)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    recipe = Recipe("a", "127.0.0.1", 1337, ssh={"target": "127.0.0.1"})
    with tunnel.open_way(recipe, Place(tmp_path, tmp_path)) as way:
        for _ in range(100):
            assert launcher_state(way.address) is None
            way.check()
        ask(way.address, "END")
        os.waitid(os.P_PID, int((tmp_path / "pid").read_text()), os.WEXITED | os.WNOWAIT)

        with pytest.raises(Refusal) as closed:
            way.check()

    assert closed.value.log == "Connection closed by remote host."
