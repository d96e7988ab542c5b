"""The causal phase and duplicate-token detection, against stock transformers on a padded batch."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pretrain.batch import Batch
from pretrain.data.duplicates import with_duplicates
from pretrain.data.masking import as_causal
from pretrain.data.tokenization import Vocabulary
from pretrain.model.compilation import Compiler
from pretrain.model.kernels import cpu
from tests.backend.gpu_paths import compiling
from tests.model.test_parity import MOSTLY_SHORT, assert_same, batch_for, loss_and_gradients, make, ours, padded

WEIGHT = 0.4


def stock_step(stock, batch, weight, mask_id):
    """The duplicates are found anew here, by comparing all pairs."""
    inputs = padded(batch, stock.config.pad_token_id)
    ids, is_real = inputs["input_ids"], inputs["attention_mask"].bool()
    distance = torch.arange(ids.shape[1]) - torch.arange(ids.shape[1])[:, None]
    seen = is_real[:, None, :] & (distance <= 0 if batch.is_causal else True)
    seen = seen | (distance == 0)
    masks = {"full_attention": seen, "sliding_attention": seen & (distance.abs() <= stock.config.sliding_window)}
    inputs["attention_mask"] = {kind: mask[:, None] for kind, mask in masks.items()}
    last_inputs = []
    with stock.model.layers[-1].register_forward_pre_hook(lambda _, arguments: last_inputs.append(arguments[0])):
        loss = stock(**inputs).loss
    is_duplicate = ((ids[:, :, None] == ids[:, None, :]) & seen & (distance != 0)).any(-1)
    scores, is_scored = 3 * F.layer_norm(last_inputs[0], (32,))[..., 0] - 1, is_real & (ids != mask_id)
    assert is_duplicate[is_scored].any() and not is_duplicate[is_scored].all()
    auxiliary = F.binary_cross_entropy_with_logits(scores[is_scored], is_duplicate[is_scored].float(), reduction="sum")
    return loss.detach(), loss_and_gradients(stock, loss + weight * auxiliary / batch.num_targets)[1]


@pytest.mark.parametrize("way", ["fused", "blocks", "buckets", "recomputed", "compiled", "fixed shape"])
@pytest.mark.parametrize(("is_causal", "weight"), [(True, 0), (False, WEIGHT), (True, WEIGHT)])
def test_loss_and_gradients_equal_the_stock_class(is_causal, weight, way, tokenizer, monkeypatch):
    stock = make("modernbert", tokenizer)
    batch = batch_for(stock, tokenizer, MOSTLY_SHORT)
    batch = as_causal(batch) if is_causal else batch
    expected = stock_step(stock, batch, weight, tokenizer.mask_token_id)
    if weight:
        batch = with_duplicates(batch, Vocabulary.of(tokenizer).is_ordinary)
    monkeypatch.setattr(cpu, "_SHORTEST_FUSED", np.inf if way == "blocks" else 0)
    options = {
        "recompute": way == "recomputed",
        "compiler": Compiler() if way == "compiled" else None,
        "duplicate_token_weight": weight,
    }
    options |= {"fixed_shape": (768, 192) if way == "fixed shape" else None, "window": 2 if is_causal else None}
    with compiling(None) if way in ("buckets", "compiled") else nullcontext():
        assert_same(ours(stock, batch, **options), expected)


def test_a_causal_batch_has_the_text_back_and_predicts_within_each_sequence():
    masked = Batch(np.array([0, 4, 8, 2, 0, 9, 2]), np.array([4, 3]), np.array([1, 5]), np.array([7, 6]))
    causal = as_causal(masked)
    assert causal.ids.tolist() == [0, 7, 8, 2, 0, 6, 2] and masked.ids[1] == 4
    assert (causal.predicted.tolist(), causal.targets.tolist()) == ([0, 1, 2, 4, 5], [7, 8, 2, 6, 2])


def test_a_duplicate_is_an_ordinary_token_that_its_own_sequence_shows_twice():
    ids, none = np.array([0, 7, 4, 8, 7, 4, 2, 0, 8, 9, 9, 9, 2]), np.empty(0, np.int64)
    batch, is_ordinary = Batch(ids, np.array([7, 6]), none, none), np.arange(10) > 4
    assert with_duplicates(batch, is_ordinary).duplicates.tolist() == [-1, 1, -1, 0, 1, -1, -1, -1, 0, 1, 1, 1, -1]
    earlier = with_duplicates(replace(batch, is_causal=True), is_ordinary)
    assert earlier.duplicates.tolist() == [-1, 0, -1, 0, 1, -1, -1, -1, 0, 0, 1, 1, -1]


def test_a_rank_with_no_sequence_has_an_empty_batch_in_both_phases():
    none = np.empty(0, np.int64)
    batch = with_duplicates(as_causal(Batch(none, none, none, none)), np.ones(5, bool))
    assert (batch.num_targets, len(batch.duplicates)) == (0, 0)
