import pytest
import torch

from .tiny import make_tiny_model


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On a busy machine, threads that spin for each other are many times slower than one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """It has no token that ends an answer, so a request runs for as long as a test needs."""
    return make_tiny_model(
        tmp_path_factory.mktemp("tiny"),
        max_shard_size="300KB",
        eos_token_id=None,
        max_position_embeddings=8192,
    )
