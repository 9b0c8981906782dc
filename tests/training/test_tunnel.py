import fcntl
import os

from flodl_modules.module_utils.agent import tunnel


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
