"""--compile and --fixed_shapes are for GPUs, but their graphs and their results show on a CPU."""

import numpy as np
import pytest
import torch

from pretrain import UsageError
from pretrain.data.duplicates import with_duplicates
from pretrain.data.masking import as_causal
from pretrain.data.tokenization import Vocabulary
from pretrain.model.compilation import Compiler
from pretrain.model.heads.language_model import LanguageModel
from pretrain.model.kernels import CpuKernels, GpuKernels
from pretrain.model.losses.sampled_softmax import VocabularySampler
from pretrain.model.packed_model import PackedModel
from pretrain.model.packing import ForwardOptions, fixed_shape_for, shaped_for
from pretrain.train import train
from tests.backend.gpu_paths import compiling
from tests.jobs import assert_same_run, tiny
from tests.model.test_parity import MOSTLY_SHORT, assert_same, batch_for, loss_and_gradients, make, ours, theirs

full = pytest.mark.full


def varied_batches(stock, tokenizer, count):
    rng = np.random.default_rng(0)
    return [
        batch_for(stock, tokenizer, rng.integers(3, rng.integers(9, 150), rng.integers(1, 6))) for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("arch", "backend"),
    [
        ("gpt2", None),
        *(pytest.param(arch, "inductor", marks=full) for arch in ("roberta", "modernbert", "gpt2")),
    ],
)
def test_compiled_layers_equal_the_stock_class_and_serve_every_batch_shape(arch, backend, tokenizer):
    stock = make(arch, tokenizer)
    first, *others = batch_for(stock, tokenizer), batch_for(stock, tokenizer, MOSTLY_SHORT)
    with compiling(backend) as graphs:
        assert_same(ours(stock, first, compiler=Compiler()), theirs(stock, first))
        with torch.compiler.set_stance("fail_on_recompile"):
            for batch in others + varied_batches(stock, tokenizer, 3):
                assert_same(ours(stock, batch, compiler=Compiler()), theirs(stock, batch))
    is_empty = [not any(node.op.startswith("call") for node in x.graph.nodes) for x in graphs]
    assert backend or is_empty == [False, True, False]  # the block, GPT-2's empty head, and the loss


@full
@pytest.mark.parametrize(("arch", "is_fixed"), [("modernbert", False), ("modernbert", True), ("roberta", False)])
def test_the_flash_path_is_compiled_once_for_all_lengths_and_windows(arch, is_fixed, tokenizer):
    """Meta tensors take a GPU's path. The graphs are the kinds of layer, the head and the loss."""
    stock = make(arch, tokenizer, dropout=0.1 * (arch == "roberta"), device="meta").bfloat16()
    model, shape = LanguageModel(stock), (768, 192) if is_fixed else None
    # torch can't trace the backward pass of the plain cross-entropy on meta tensors.
    sample = VocabularySampler(np.ones(len(tokenizer))).sample(0.5) if arch == "roberta" else None
    with compiling("aot_eager" if arch == "roberta" else None):
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        for window, batch in enumerate(varied_batches(stock, tokenizer, 5), 1):
            model.options = ForwardOptions(
                window, sample, compiler=Compiler(), kernels=GpuKernels(True), fixed_shape=shape
            )
            model(batch).backward()
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == {"modernbert": 5, "roberta": 4}[arch]


@full
@pytest.mark.parametrize("shape", [None, (768, 192)])
def test_the_flash_path_is_compiled_once_for_each_phase(shape, tokenizer):
    stock, is_ordinary = make("modernbert", tokenizer, device="meta").bfloat16(), Vocabulary.of(tokenizer).is_ordinary
    model, masked = LanguageModel(stock), varied_batches(stock, tokenizer, 4)
    model.options = ForwardOptions(
        duplicate_token_weight=0.4, compiler=Compiler(), kernels=GpuKernels(True), fixed_shape=shape
    )
    with compiling():
        for batches in (map(as_causal, masked), masked):
            first, *others = (with_duplicates(batch, is_ordinary) for batch in batches)
            model(first).backward()
            with torch.compiler.set_stance("fail_on_recompile"):
                for batch in others:
                    model(batch).backward()
    assert all(weight.grad is not None for weight in stock.parameters())


@full
@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_200_steps_compile_only_at_the_start_of_a_phase_and_give_the_uncompiled_run(fixed_shapes, tmp_path):
    flags = {"recipe": "fast", "num_layers": 4, "tokens_per_batch": 128, "sampled_vocabulary": 100, "lr": 1e-4}
    flags |= {"num_iterations": 200, "ds_config": "zero1", "eval_every": 50}
    with compiling() as graphs:
        run = train(**tiny(tmp_path, "compiled", **flags, compile=True, fixed_shapes=fixed_shapes))
    # The first layer, a middle one, the last, the head and the loss. The last two have a fixed shape for each phase.
    assert len(graphs) == (7 if fixed_shapes else 5)
    assert_same_run(run, train(**tiny(tmp_path, "plain", **flags)), 1e-3)


@full
def test_recomputing_a_compiled_layer_draws_the_same_dropout_masks(tokenizer):
    stock, results = make("gpt2", tokenizer, dropout=0.2), []
    with compiling("inductor"):
        for recompute in (False, True):
            torch.manual_seed(1)
            results.append(ours(stock, batch_for(stock, tokenizer), compiler=Compiler(), recompute=recompute))
    assert_same(*results, tolerance=1e-6)


def test_a_cpu_says_that_it_does_not_compile_and_gives_the_same_run(tmp_path, log):
    run = train(**tiny(tmp_path, "compiled", compile=True, dropout=0.1))
    assert sum("--compile applies to GPUs" in line for line in log) == 1
    assert_same_run(run, train(**tiny(tmp_path, "plain", dropout=0.1)))


@pytest.mark.parametrize("way", ["fused", "buckets", "sampled"])
@pytest.mark.parametrize("spare", [(1, 40), (300, 0), (0, 0)])
def test_a_fixed_shape_changes_nothing(way, spare, tokenizer, monkeypatch):
    if way == "buckets":
        monkeypatch.setattr("pretrain.model.kernels.for_device", lambda device: GpuKernels())
    stock = make("modernbert", tokenizer)
    batch = batch_for(stock, tokenizer)
    shape = (batch.num_tokens + spare[0], batch.num_targets + spare[1])
    sample = VocabularySampler(np.ones(len(tokenizer))).sample(0.5) if way == "sampled" else None
    assert_same(ours(stock, batch, fixed_shape=shape, sample=sample), theirs(stock, batch))


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        ({}, {(320, 64)}),
        ({"arch": "modernbert", "causal_fraction": 0.5, "duplicate_token_weight": 0.4}, {(320, 320), (320, 64)}),
    ],
)
def test_fixed_shapes_give_every_step_of_a_phase_one_shape_and_the_same_run(phases, expected, tmp_path, monkeypatch):
    flags = {"tokens_per_batch": 200, "gradient_accumulation_steps": 2, "eval_every": 0} | phases
    plain, pack, shapes = train(**tiny(tmp_path, "plain", **flags)), PackedModel.pack_padded, set()

    def noting(self, batch):
        packed = pack(self, batch)
        if self.training:  # a checkpoint's loss is scored on batches as they are
            shapes.add((len(packed.ids), len(packed.predicted)))
        return packed

    monkeypatch.setattr(PackedModel, "pack_padded", noting)
    assert_same_run(train(**tiny(tmp_path, "fixed", **flags, fixed_shapes=True)), plain, 1e-5)
    assert shapes == expected


def test_fixed_shapes_need_a_token_budget(tmp_path):
    with pytest.raises(UsageError, match=r"--fixed_shapes.*--tokens_per_batch"):
        train(**tiny(tmp_path, fixed_shapes=True))


def test_more_predictions_than_the_fixed_shape_holds_are_all_kept(tokenizer):
    stock = make("roberta", tokenizer)
    shape, batch = fixed_shape_for(200, 30), batch_for(stock, tokenizer, (2,) * 100)
    assert batch.num_targets > shape[1] and shaped_for(batch, CpuKernels(), shape).num_tokens == shape[0]
    assert_same(ours(stock, batch, fixed_shape=shape), theirs(stock, batch))


def test_a_batch_copied_ahead_runs_under_the_later_options_and_is_let_go(tokenizer):
    stock = make("modernbert", tokenizer)
    model, batch = LanguageModel(stock), batch_for(stock, tokenizer)
    ids = model.pack_padded(model.copy_ahead(batch)).ids
    model.options = ForwardOptions(window=2)
    assert model.pack_padded(batch).ids is ids
    assert_same(loss_and_gradients(stock, model(batch) / batch.num_targets), ours(stock, batch, window=2), 0)
    del batch
    assert not model._copied
