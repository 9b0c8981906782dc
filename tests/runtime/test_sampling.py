import pytest
import torch
import transformers

from flodl_runtime.protocol import Sampling
from flodl_runtime.serving.scheduling.jobs import draw
from flodl_runtime.stage.sampling import sample

LOGITS = torch.randn(20, generator=torch.Generator().manual_seed(0)) * 2


@pytest.mark.parametrize("min_p", [0, 0.1, 0.4, 1])
@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"),
    [(1, 1, 0), (0.5, 1, 0), (2, 1, 5), (1, 0.8, 0), (1.5, 0.7, 8), (1, 1, 99)],
)
def test_tokens_are_as_likely_as_in_transformers(temperature, top_p, top_k, min_p):
    scores = transformers.TopKLogitsWarper(top_k or 20)(None, LOGITS[None] / temperature)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = transformers.MinPLogitsWarper(min_p)(None, scores)[0].softmax(0)

    tokens = [
        sample(LOGITS, Sampling(temperature, top_p, top_k, (n + 0.5) / 1000, min_p)) for n in range(1000)
    ]

    shares = torch.bincount(torch.tensor(tokens), minlength=20) / 1000
    torch.testing.assert_close(shares, expected, atol=0.0011, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("number", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("how", [(0, 1, 0), (5e-324, 1, 0), (1, 1e-300, 0), (9, 1, 1)])
def test_settings_at_their_limits_choose_the_best_token(how, number):
    assert sample(LOGITS, Sampling(*how, number)) == LOGITS.argmax()


def test_draws_are_spread_evenly_and_never_change():
    numbers = [draw(7, position) for position in range(4000)]
    assert all(900 < sum(int(number * 4) == quarter for number in numbers) < 1100 for quarter in range(4))
    assert draw(7, 0) == 0.9609280730848716


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(value, temperature):
    assert sample(LOGITS.index_fill(0, torch.tensor(7), value), Sampling(temperature, 1, 0, 0.5)) is None


def test_equal_logits_share_top_p_and_top_k_in_the_order_of_the_vocabulary():
    assert sample(torch.zeros(10), Sampling(1, 0.45, 0, 0.99)) == 4
    assert sample(torch.zeros(10), Sampling(1, 1, 3, 0.99)) == 2
