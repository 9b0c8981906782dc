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


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """No size is a power of two or a multiple of a vector, and it has every optional part."""
    return make_tiny_model(
        tmp_path_factory.mktemp("awkward"),
        "qwen3",
        num_hidden_layers=2,
        hidden_size=70,
        intermediate_size=150,
        num_attention_heads=6,
        head_dim=38,
        attention_bias=True,
        tie_word_embeddings=True,
        use_sliding_window=True,
        sliding_window=37,
        layer_types=["sliding_attention", "full_attention"],
    )
