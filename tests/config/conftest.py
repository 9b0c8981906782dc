import pytest

from flodl_deploy.config import load_cluster
from flodl_modules.module_utils.base.findings import Refusal


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    """A control node named `laptop` with its own home, where any look-up or connection fails the test."""

    def forbidden(*arguments, **_):
        pytest.fail(f"The loader used the network: {arguments}")

    monkeypatch.delenv("FDL_ENV", raising=False)
    monkeypatch.setenv("FLODL_HOST_NAME", "laptop")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("getaddrinfo", "gethostbyname", "getfqdn", "socket.connect"):
        monkeypatch.setattr(f"socket.{name}", forbidden)


@pytest.fixture
def write(tmp_path):
    def write(text, name="fdl.cluster.yml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def load(write):
    return lambda text, name="fdl.cluster.yml", env=None: load_cluster(write(text, name), env)


@pytest.fixture
def errors(load):
    def errors(*arguments, **options):
        with pytest.raises(Refusal) as caught:
            load(*arguments, **options)
        assert caught.value.exit_code == 2
        return caught.value.findings

    return errors
