import pytest

from .tiny import make_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """It has no token that ends an answer, so a request runs for as long as a test needs."""
    return make_tiny_model(
        tmp_path_factory.mktemp("tiny"),
        max_shard_size="300KB",
        eos_token_id=None,
        max_position_embeddings=8192,
    )
