import numpy as np
import pytest
import torch

from pretrain.batch import Batch
from pretrain.model.attention.blocks import attend
from pretrain.model.dropout import dropout
from pretrain.model.packing import AttentionPattern, PackedBatch


def packed(*lengths):
    places = np.arange(sum(lengths))
    return PackedBatch(Batch(places, np.array(lengths), places, places), torch.device("cpu"))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_keeps_the_mean_and_follows_the_seed(rate):
    module, ones = torch.nn.Dropout(rate), torch.ones(1000, 1000, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout(ones, module), dropout(ones, module)
    assert float((first == 0).float().mean()) == pytest.approx(rate, abs=2e-3)
    assert first.mean().item() == pytest.approx(1, abs=4e-3)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(rate**2, abs=2e-3)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones, module), first)
    assert dropout(ones, module.eval()) is ones


def test_attention_drops_weights_at_its_rate():
    zeros, one_hot = torch.zeros(200, 4, 200), torch.eye(200)[:, None].expand(-1, 4, -1)
    torch.manual_seed(0)
    weights = attend(zeros, zeros, one_hot, packed(200), AttentionPattern(1.0, dropout=0.1), only_predicted=False)
    assert float((weights == 0).float().mean()) == pytest.approx(0.1, abs=4e-3)
    assert float(weights.mean()) == pytest.approx(1 / 200, rel=5e-3)


@pytest.mark.parametrize("shape", [{}, {"window": 2}, {"causal": True}])
def test_attention_gradients_are_right_with_dropout(shape):
    def function(query, key, value):
        torch.manual_seed(0)
        return attend(
            query, key, value, packed(5, 1, 7), AttentionPattern(0.5, dropout=0.3, **shape), only_predicted=False
        )

    assert torch.autograd.gradcheck(function, list(torch.randn(3, 13, 2, 2, dtype=torch.float64, requires_grad=True)))
