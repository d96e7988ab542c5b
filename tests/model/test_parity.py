"""Every fast path against stock transformers on a padded batch: the loss and all gradients."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from pretrain.batch import Batch
from pretrain.config.checks import architecture_names
from pretrain.config.flags import Flags
from pretrain.data.masking import Masking, NextToken
from pretrain.data.rng import splitmix64
from pretrain.data.sequences import Sequences
from pretrain.data.tokenization import Vocabulary
from pretrain.model import attention, kernels
from pretrain.model.attention import blocks, varlen
from pretrain.model.compilation import Compiler
from pretrain.model.heads.language_model import LanguageModel
from pretrain.model.kernels import GpuKernels, cpu
from pretrain.model.loading import hf_models
from pretrain.model.loading.hf_models import write_model
from pretrain.model.loading.model_init import init_weights
from pretrain.model.losses import blocked_cross_entropy, fused_cross_entropy, sampled_softmax
from pretrain.model.losses.sampled_softmax import VocabularySampler
from pretrain.model.main_grad import MainGrad
from pretrain.model.packing import AttentionPattern, ForwardOptions, PackedBatch

ARCHS = architecture_names()
LENGTHS = (3, 200, 17, 2, 131, 64)  # ModernBERT's window is 64 to each side
# Short ones of three shapes, among long ones whose last blocks are small under a window.
MOSTLY_SHORT = (5, 131, 16, 2, 20, 133, 9, 32, 17, 70, 140, 40, 33, 48, 12)


def make(arch, tokenizer, dropout=0.0, device="cpu"):
    flags = Flags(arch=arch, num_layers=3, num_heads=4, h_dim=32, ff_dim=48, dropout=dropout)
    torch.manual_seed(0)
    stock = hf_models.new_model(hf_models.new_config(flags, tokenizer))
    # At its first size attention is near uniform, which would hide a wrong pattern.
    for weight in stock.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return stock.to(device)


def batch_for(stock, tokenizer, lengths=LENGTHS):
    vocabulary = Vocabulary.of(tokenizer)
    ids = np.random.default_rng(0).choice(vocabulary.ordinary_ids, sum(lengths)).astype(np.int64)
    sequences = Sequences(ids, np.array(lengths), splitmix64(np.arange(len(lengths))))
    return (NextToken if hf_models.is_causal(stock.config) else Masking)(vocabulary)(sequences)


def padded(batch, pad_id, causal=False):
    is_real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
    ids, labels, flat = np.full(is_real.shape, pad_id), np.full(is_real.shape, -100), np.full(len(batch.ids), -100)
    flat[batch.predicted] = batch.targets
    ids[is_real], labels[is_real] = batch.ids, batch.ids if causal else flat
    return {
        "input_ids": torch.tensor(ids),
        "attention_mask": torch.tensor(is_real).long(),
        "labels": torch.tensor(labels),
    }


def loss_and_gradients(stock, loss):
    stock.zero_grad()
    loss.backward()
    return loss.detach().float(), {name: weight.grad.float().clone() for name, weight in stock.named_parameters()}


def ours(stock, batch, **options):
    model = LanguageModel(stock)
    model.options = ForwardOptions(**options)
    return loss_and_gradients(stock, model(batch) / len(batch.predicted))


def theirs(stock, batch):
    inputs = padded(batch, stock.config.pad_token_id, hf_models.is_causal(stock.config))
    return loss_and_gradients(stock, stock(**{key: x.to(stock.device) for key, x in inputs.items()}).loss)


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("way", ["fused", "blocks", "buckets", "recomputed", "vocabulary in blocks", "head in chunks"])
@pytest.mark.parametrize("arch", ARCHS)
def test_loss_and_gradients_equal_the_stock_class(arch, way, tokenizer, monkeypatch):
    stock = make(arch, tokenizer)
    batch = batch_for(stock, tokenizer)
    monkeypatch.setattr(cpu, "_SHORTEST_FUSED", 0 if way != "blocks" else np.inf)
    if way == "buckets":
        monkeypatch.setattr(kernels, "for_device", lambda device: kernels.GpuKernels())
    if way == "vocabulary in blocks":
        monkeypatch.setattr(blocked_cross_entropy, "_WORDS_PER_BLOCK", 70)
    if way == "head in chunks":
        monkeypatch.setattr(
            blocked_cross_entropy, "summed_cross_entropy", lambda *x: fused_cross_entropy.summed_cross_entropy(*x[:4])
        )
        monkeypatch.setattr(fused_cross_entropy, "_ELEMENTS_PER_CHUNK", 2000)
    assert_same(ours(stock, batch, recompute=way == "recomputed"), theirs(stock, batch))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("shortest_fused", [0, np.inf])
def test_short_sequences_equal_the_stock_class_fused_or_stacked(arch, shortest_fused, tokenizer, monkeypatch):
    monkeypatch.setattr(cpu, "_SHORTEST_FUSED", shortest_fused)
    stock = make(arch, tokenizer)
    batch = batch_for(stock, tokenizer, MOSTLY_SHORT)
    assert_same(ours(stock, batch), theirs(stock, batch))


@pytest.mark.parametrize("window", [None, 2])
def test_stacking_takes_fewer_products_and_changes_no_dropout_mask(window, tokenizer, monkeypatch):
    stock = make("roberta", tokenizer, dropout=0.3)
    batch = batch_for(stock, tokenizer, MOSTLY_SHORT)
    results, products = [], []
    for largest in (blocks._LARGEST_STACKED, 0):
        monkeypatch.setattr(blocks, "_LARGEST_STACKED", largest)
        torch.manual_seed(0)
        results.append(ours(stock, batch, window=window))
        packed, pattern = PackedBatch(batch, stock.device), AttentionPattern(1, window=window)
        products.append(len(blocks.BlockPlan(packed, pattern, False, torch.empty(1, 4, 8)).parts))
    assert products[0] < products[1] / 2
    assert_same(*results)


def test_the_blocked_head_bears_logits_far_apart(monkeypatch):
    monkeypatch.setattr(blocked_cross_entropy, "_WORDS_PER_BLOCK", 16)
    torch.manual_seed(0)
    hidden, weight, bias = ((10 * torch.randn(*shape)).requires_grad_() for shape in ((9, 8), (50, 8), (50,)))
    targets = torch.tensor([0, 49, 7, 7, 30, 16])
    losses = (
        blocked_cross_entropy.summed_cross_entropy(hidden, weight, bias, targets, None),
        F.cross_entropy(F.linear(hidden, weight, bias)[:6], targets, reduction="sum"),
    )
    found, expected = ((loss, *torch.autograd.grad(loss, (hidden, weight, bias))) for loss in losses)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_tables_home_gets_the_sum_of_the_micro_steps_and_nothing_older(is_sampled, tokenizer):
    stock = make("roberta", tokenizer)
    batch, (name, table) = batch_for(stock, tokenizer), next(stock.named_parameters())
    expected = theirs(stock, batch)[1][name]
    home, model = MainGrad(torch.full_like(table, torch.nan)), LanguageModel(stock)
    home.attach_to(table)
    model.options = ForwardOptions(
        sample=VocabularySampler(np.ones(len(tokenizer))).sample(0.5) if is_sampled else None
    )
    for _ in range(2):
        stock.zero_grad()
        (model(batch) / len(batch.predicted) / 2).backward()
        assert table.grad.is_sparse
        home.add(table.grad)
    assert_same(home.total, expected)


@pytest.mark.parametrize("arch", ARCHS)
def test_bf16_is_as_near_to_fp32_as_the_stock_class_is(arch, tokenizer):
    stock = make(arch, tokenizer)
    batch = batch_for(stock, tokenizer, (3, 70, 17))
    exact, rounded = theirs(stock, batch), copy.deepcopy(stock).bfloat16()

    def error(result):
        return sum(float((result[1][name] - exact[1][name]).square().sum()) for name in exact[1]) ** 0.5

    found = ours(rounded, batch)
    assert float(found[0]) == pytest.approx(float(exact[0]), abs=0.03)
    assert error(found) < 1.5 * error(theirs(rounded, batch))


def test_modernbert_with_a_narrow_window_equals_the_stock_class_with_that_window(tokenizer):
    stock = make("modernbert", tokenizer)
    narrow = hf_models.new_model(LanguageModel(stock).architecture.with_window(stock.config, 2))
    narrow.load_state_dict(stock.state_dict())
    batch = batch_for(stock, tokenizer)
    assert_same(ours(stock, batch, window=2), theirs(narrow, batch))
    assert abs(ours(stock, batch)[0] - ours(stock, batch, window=2)[0]) > 1e-3


@pytest.mark.parametrize("arch", ["roberta", "bert"])
def test_a_window_equals_a_banded_mask_in_two_layers_of_three(arch, tokenizer):
    stock = make(arch, tokenizer)
    batch = batch_for(stock, tokenizer, (150,))
    found = ours(stock, batch, window=3)
    places = torch.arange(150)
    band = torch.where((places - places[:, None]).abs() <= 3, 0.0, -torch.inf)[None, None]
    for layer in stock.base_model.encoder.layer[1:]:
        layer.register_forward_pre_hook(lambda _, arguments: (arguments[0], band, *arguments[2:]))
    assert_same(found, theirs(stock, batch))


@pytest.mark.parametrize("arch", ARCHS)
def test_recomputing_gives_the_same_gradients_with_dropout_and_keeps_less(arch, tokenizer):
    stock = make(arch, tokenizer, dropout=0.2)
    batch, results, kept = batch_for(stock, tokenizer), [], []
    for recompute in (False, True):
        model, sizes = LanguageModel(stock), []
        model.options = ForwardOptions(recompute=recompute)
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: (sizes.append(x.numel()), x.detach())[1], lambda x: x
        ):
            loss = model(batch) / len(batch.predicted)
        results.append(loss_and_gradients(stock, loss))
        kept.append(sum(sizes))
    assert_same(*results, tolerance=1e-6)
    assert kept[1] < kept[0] / 3


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_aligning_the_vocabulary_changes_no_loss_or_gradient(has_bias, dtype):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, dtype=dtype, requires_grad=True) for shape in ((9, 8), (50, 8), (50,)))
    inputs, targets = (hidden, weight, bias)[: 2 + has_bias], torch.tensor([0, 49, 7, 7, 30, 16])
    plain = (weight, bias if has_bias else None)
    aligned = fused_cross_entropy.with_aligned_vocabulary(*plain)
    losses = [fused_cross_entropy.summed_cross_entropy(hidden, *projection, targets) for projection in (aligned, plain)]
    assert len(aligned[0]) == 64
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, inputs)) for loss in losses))


@pytest.mark.parametrize("arch", ["roberta", "gpt2"])
def test_a_sample_of_the_whole_vocabulary_gives_the_stock_loss(arch, tokenizer):
    stock = make(arch, tokenizer)
    batch, sampler = batch_for(stock, tokenizer), VocabularySampler(np.ones(len(tokenizer)))
    assert_same(ours(stock, batch, sample=sampler.sample(0.5)), theirs(stock, batch))


def test_a_smaller_sample_is_right_on_average(tokenizer):
    stock = make("roberta", tokenizer)
    batch, sampler = batch_for(stock, tokenizer, (40,)), VocabularySampler.of(10**4 // np.arange(1, 301), 120)
    samples = [sampler.sample(offset) for offset in np.arange(0.01, 1, 0.02)]
    assert {len(sample.ids) for sample in samples} == {120} and sampler.chances[0] == 1
    chosen = np.bincount(np.concatenate([sample.ids for sample in samples])) / len(samples)
    assert chosen == pytest.approx(sampler.chances, abs=0.021)
    losses = [float(ours(stock, batch, sample=sample)[0]) for sample in samples]
    assert np.mean(losses) == pytest.approx(float(theirs(stock, batch)[0]), abs=0.02)


def test_another_architecture_runs_padded(tokenizer):
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48, "dropout": 0, "attention_dropout": 0}
    stock = hf_models.new_model(transformers.DistilBertConfig(vocab_size=len(tokenizer), pad_token_id=1, **sizes))
    batch = batch_for(stock, tokenizer)
    assert LanguageModel(stock).architecture is None
    assert_same(ours(stock, batch), theirs(stock, batch))


@pytest.mark.parametrize("arch", ARCHS)
def test_an_exported_model_gives_the_same_logits_in_stock_transformers(arch, tokenizer, tmp_path):
    stock = make(arch, tokenizer).eval()
    write_model(tmp_path, hf_models.empty_model(stock.config), dict(stock.named_parameters()), tokenizer)
    auto = transformers.AutoModelForCausalLM if arch == "gpt2" else transformers.AutoModelForMaskedLM
    loaded, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    batch = batch_for(stock, tokenizer, (512,))
    with torch.no_grad():
        loss, guesses = LanguageModel(stock)(batch, predict=True)
        logits = loaded(torch.tensor(batch.ids)[None]).logits[0, batch.predicted]
    assert torch.equal(guesses, logits.argmax(-1))
    assert_same(loss / len(guesses), F.cross_entropy(logits, torch.tensor(batch.targets)))


@pytest.mark.parametrize("arch", ARCHS)
def test_first_weights_are_drawn_as_the_stock_class_draws_them(arch, tokenizer):
    config = hf_models.new_config(Flags(arch=arch, num_layers=3, num_heads=4, h_dim=128, ff_dim=128), tokenizer)
    drawn, stock = dict(init_weights(config, seed=1)), dict(hf_models.new_model(config).named_parameters())
    assert drawn.keys() == stock.keys()
    for name, weight in stock.items():
        assert float(drawn[name].square().mean().sqrt()) == pytest.approx(
            weight.square().mean().sqrt().item(), rel=0.25
        )
    assert_same(dict(init_weights(config, seed=1)), drawn, tolerance=0)
    assert not torch.equal(next(init_weights(config, seed=2))[1], next(iter(drawn.values())))


def test_a_batch_with_nothing_to_predict_adds_nothing(tokenizer):
    stock, nothing = make("roberta", tokenizer), np.empty(0, np.int64)
    loss, gradients = loss_and_gradients(stock, LanguageModel(stock)(Batch(nothing, nothing, nothing, nothing)))
    assert loss == 0 and not any(gradient.any() for gradient in gradients.values())


def test_a_kernel_that_fails_its_check_is_not_used(tokenizer, monkeypatch, log):
    """On a CPU torch's own variable-length kernel raises, as on a card that it doesn't suit."""
    check = (make("roberta", tokenizer).config, torch.device("cpu"), torch.float32)
    monkeypatch.setattr(attention.varlen, "applies", lambda *arguments: True)
    assert not varlen.trusts_fast_kernel(*check)
    assert "failed" in log[-1] and "bucketed" in log[-1]
    monkeypatch.setattr(attention.varlen, "attend", attention.buckets.attend)
    assert varlen.trusts_fast_kernel(*check)
    monkeypatch.setattr(
        attention.varlen, "attend", lambda *x: attention.buckets.attend(*x[:4], replace(x[4], window=None))
    )
    assert not varlen.trusts_fast_kernel(*check)
    assert "differs" in log[-1]


@pytest.mark.parametrize("fault", [None, "drops nothing", "other masks going back"])
def test_a_kernels_dropout_is_checked(fault, tokenizer, monkeypatch):
    def attend(query, key, value, packed, pattern):
        pattern = replace(pattern, dropout=0.0) if fault == "drops nothing" else pattern
        output, other = (attention.buckets.attend(query, key, value, packed, pattern) for _ in range(2))
        return output.detach() + other - other.detach() if fault else output

    monkeypatch.setattr(attention.varlen, "applies", lambda *arguments: True)
    monkeypatch.setattr(attention.varlen, "attend", attend)
    config = make("roberta", tokenizer, dropout=0.1).config
    assert varlen.trusts_fast_kernel(config, torch.device("cpu"), torch.float32) == (fault is None)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ARCHS)
def test_on_a_gpu(arch, tokenizer):
    stock = make(arch, tokenizer, device="cuda")
    batch = batch_for(stock, tokenizer)
    assert_same(ours(stock, batch), theirs(stock, batch), 1e-4)
    if attention.varlen.applies(stock.device, torch.bfloat16, 8):
        assert varlen.trusts_fast_kernel(stock.config, stock.device, torch.bfloat16)
        assert_same(ours(stock.bfloat16(), batch, kernels=GpuKernels(True)), theirs(stock, batch), 0.05)
        assert_same(ours(stock, batch, kernels=GpuKernels(True), compiler=Compiler()), theirs(stock, batch), 0.05)
        assert varlen.trusts_fast_kernel(make(arch, tokenizer, dropout=0.1).config, stock.device, torch.bfloat16)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_fused_sampled_loss_equals_cross_entropy_over_the_target_and_the_sample(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(cpu, "_ELEMENTS_PER_CHUNK", 7 * 40)
    torch.manual_seed(0)
    sample, targets = VocabularySampler.of(10**4 // np.arange(1, 101), 40).sample(0.3), np.arange(0, 90, 3)
    packed = PackedBatch(Batch(np.arange(30), np.array([30]), np.arange(30), targets), torch.device("cpu"))
    # The last two rows of the hidden states are padding.
    inputs = [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in [(32, 16), (100, 16), (100,)]]
    found = sampled_softmax.sampled_cross_entropy(*inputs, packed, sample)

    hidden, weight, bias = exact = [x.detach().double().requires_grad_() for x in inputs]
    logits, is_own = F.linear(hidden[:30], weight, bias), torch.from_numpy(sample.ids == targets[:, None])
    assert 0 < is_own.sum() < len(targets)
    negatives = (logits[:, sample.ids] + torch.from_numpy(sample.corrections)).masked_fill(is_own, -torch.inf)
    scores = torch.cat([logits[np.arange(30), targets][:, None], negatives], 1)
    expected = F.cross_entropy(scores, torch.zeros(30, dtype=torch.long), reduction="sum")
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    for gradient, wanted in zip(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, exact), strict=True):
        assert (gradient - wanted).norm() < tolerance * wanted.norm()


def test_padded_predictions_dont_push_a_full_batch_into_the_next_size(tokenizer):
    stock = make("modernbert", tokenizer)
    batch = batch_for(stock, tokenizer, (120, 120, 15))
    packed = LanguageModel(stock).pack_padded(batch)
    assert len(packed.ids) == 256 and len(packed.predicted) > batch.num_targets + 1
    assert_same(ours(stock, batch), theirs(stock, batch))
