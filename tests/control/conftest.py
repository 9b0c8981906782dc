import pytest

from tests.runtime.tiny import make_tiny_model

from .hub import FakeHub


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("sharded"), max_shard_size="300KB")


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api

    with FakeHub(sharded) as server:
        monkeypatch.setenv("FLODL_HOME", str(tmp_path))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        yield server
        server.shutdown()
