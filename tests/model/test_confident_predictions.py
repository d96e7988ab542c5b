import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pretrain.batch import Batch
from pretrain.model.losses import blocked_cross_entropy, fused_cross_entropy
from pretrain.model.losses.sampled_softmax import VocabularySampler, sampled_cross_entropy
from pretrain.model.packing import PackedBatch

WORDS = 4097  # the blocked head's last block is one word
TARGETS = torch.tensor([0, 2500, WORDS - 1])


def sampled(hidden, weight, bias, targets):
    places = np.arange(len(hidden))
    packed = PackedBatch(Batch(places, np.array([len(hidden)]), places, targets.numpy()), hidden.device)
    return sampled_cross_entropy(hidden, weight, bias, packed, VocabularySampler(np.ones(WORDS)).sample(0.5))


HEADS = {
    "bf16": (fused_cross_entropy.summed_cross_entropy, torch.bfloat16, 1e-2),
    "fp16": (fused_cross_entropy.summed_cross_entropy, torch.float16, 5e-3),
    "fp32": (fused_cross_entropy.summed_cross_entropy, torch.float32, 1e-4),
    "blocked fp32": (lambda *inputs: blocked_cross_entropy.summed_cross_entropy(*inputs, None), torch.float32, 1e-4),
    "sampled bf16": (sampled, torch.bfloat16, 1e-2),
    "sampled fp32": (sampled, torch.float32, 1e-4),
}


@pytest.mark.parametrize("probability", [1e-6, 0.5, 0.9, 0.997, 0.999, 0.99999])
@pytest.mark.parametrize("name", HEADS)
def test_the_loss_and_its_gradients_are_those_of_fp64(name, probability):
    summed_loss, dtype, tolerance = HEADS[name]
    torch.manual_seed(0)
    # With one-hot hidden states the logits are the weights, unrounded. The last row is padding.
    weight = torch.randn(WORDS, 4)
    weight[TARGETS, range(3)] = weight.logsumexp(0)[:3] + math.log(probability / (1 - probability))
    inputs = [x.to(dtype).requires_grad_() for x in (torch.eye(4), weight, torch.zeros(WORDS))]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    loss, exact_loss = summed_loss(*inputs, TARGETS), F.cross_entropy(F.linear(*exact)[:3], TARGETS, reduction="sum")
    scale = 1024  # fp16 trains with loss scaling
    found, expected = (
        (x.detach(), *torch.autograd.grad(x * scale, leaves)) for x, leaves in ((loss, inputs), (exact_loss, exact))
    )
    for value, wanted in zip(found, expected, strict=True):
        assert (value.double() - wanted).norm() <= tolerance * wanted.norm()
