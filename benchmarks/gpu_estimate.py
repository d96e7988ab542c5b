"""This benchmark counts what one step asks of a GPU, without a GPU, and estimates its time on one H100.

    python -m benchmarks.gpu_estimate                           # --recipe fast --model_size base, 65,536 tokens
    python -m benchmarks.gpu_estimate --recipe classic --rows '[zero1,trainer]' --kernels 12

The real engine and model run on meta tensors, in bf16. Every sequence has the full length, so Trainer pads nothing.
The counts are of torch's operators, and the times are an estimate: no GPU has confirmed them.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any
from unittest.mock import patch

import fire
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measuring import print_table
from benchmarks.operations import H100_DERATED, H100_PEAK, Operation, Recorder, device_seconds, fused, step_seconds
from pretrain.backend import compat
from pretrain.backend.engine import Engine
from pretrain.batch import Batch
from pretrain.config import deepspeed_file
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.config.levels import read_request
from pretrain.distributed.context import DistContext, init_distributed
from pretrain.distributed.launch_env import LaunchEnv
from pretrain.model import compilation
from pretrain.model.heads.language_model import LanguageModel
from pretrain.model.kernels import GpuKernels
from pretrain.model.loading import hf_models
from pretrain.model.losses.sampled_softmax import VocabularySampler
from pretrain.model.packing import ForwardOptions

META = torch.device("meta")
FLAGS = {"recipe": "fast", "model_size": "base", "tokens_per_batch": 65536}
ROWS = ("zero1+compile", "zero1", "zero1_offload", "zero0", "trainer")
WARM_UP_STEPS = 2  # DeepSpeed's timer starts after these


class Tokenizer:
    """A model's config needs this much of roberta-base's tokenizer."""

    bos_token_id, pad_token_id, eos_token_id, size = 0, 1, 2, 50265
    model_input_names = ("input_ids",)

    def get_vocab(self) -> dict[str, int]:
        return {"last": self.size - 1}


def new_model(flags: Flags) -> Any:
    with META:
        return hf_models.empty_model(hf_models.new_config(flags, Tokenizer(), flags.max_seq_length))


def full_batch(flags: Flags) -> Batch:
    length = flags.max_seq_length
    tokens = flags.tokens_per_batch // length * length if flags.tokens_per_batch else flags.batch_size * length
    share = 1 if flags.arch == "gpt2" else flags.mask_prob
    predicted = np.linspace(0, tokens - 1, round(share * tokens)).astype(np.int64)
    return Batch(np.full(tokens, 5), np.full(tokens // length, length), predicted, np.full(len(predicted), 5))


@contextmanager
def as_on_a_gpu(recorder: Recorder) -> Iterator[None]:
    """Make torch choose the operators for meta tensors that it chooses for a GPU's."""
    make_tensor = torch.tensor

    def tensor(data: Any, *, device: Any = None, **options: Any) -> Tensor:
        return make_tensor(data, **options).to(device)

    def dropout(hidden: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(hidden, p, True)[0] if training and p else hidden

    def cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean", ignore_index: int = -100) -> Tensor:
        """These are its own two operators. The compiler loses the gradient of the usual call on meta tensors."""
        kind = ("none", "mean", "sum").index(reduction)
        return torch.ops.aten.nll_loss_forward(logits.float().log_softmax(-1), targets, None, kind, ignore_index)[0]

    with (
        patch.object(F, "cross_entropy", cross_entropy),
        patch.object(torch, "tensor", tensor),
        patch.object(F, "dropout", dropout),
        patch("torch.optim.adam._device_dtype_check_for_fused"),
        patch("torch.nn.utils.clip_grad._device_has_foreach_support"),
        recorder,
    ):
        yield


@contextmanager
def one_meta_rank(recorder: Recorder) -> Iterator[DistContext]:
    """Show DeepSpeed the meta device as its accelerator. A single rank's collectives change nothing."""
    compat.import_deepspeed()
    from deepspeed.accelerator import get_accelerator

    def typed(dtype: torch.dtype) -> property:
        return property(lambda _: lambda values: torch.tensor(values, dtype=dtype, device=META))

    accelerator: dict[str, Any] = {
        **dict.fromkeys(("device_name", "current_device_name"), lambda *_: "meta"),
        "ByteTensor": typed(torch.uint8),
        "FloatTensor": typed(torch.float32),
        "synchronize": lambda *_: recorder.sync(),
    }
    with ExitStack() as stack:
        stack.enter_context(init_distributed(LaunchEnv(), timedelta(minutes=30)))
        stack.enter_context(patch.multiple(type(get_accelerator()), **accelerator))
        for name in ("all_reduce", "broadcast"):
            stack.enter_context(patch.object(torch.distributed, name))
        stack.enter_context(patch.object(compilation, "compiled", cache(recorder.compiled)))
        stack.enter_context(as_on_a_gpu(recorder))
        yield DistContext(0, 1, 0, 1, META)


def our_step(flags: Flags, ds_config: str, is_compiled: bool = False) -> list[Operation]:
    recorder, model, batch = Recorder(), LanguageModel(new_model(flags)), full_batch(flags)
    sampler = flags.sampled_vocabulary and VocabularySampler.of(np.zeros(Tokenizer.size), flags.sampled_vocabulary)
    model.options = ForwardOptions(
        sample=sampler.sample(0.5) if sampler else None,
        compiler=compilation.Compiler() if is_compiled else None,
        kernels=GpuKernels(has_varlen=True),
    )
    plan = BatchPlan(batch.num_tokens * flags.gradient_accumulation_steps, True, 1, flags.gradient_accumulation_steps)
    values: dict[str, Any] = {"lr": flags.lr, "dtype": "bf16", "torch_adam": True, "bucket": model.weight_count}
    config = deepspeed_file.filled_in(deepspeed_file.read_ds_config(ds_config), flags, plan, **values)
    with one_meta_rank(recorder) as ctx:
        engine = Engine(model, config, ctx, model.matrices if flags.optimizer == "muon" else [])
        engine.load((name, torch.empty(shape, device=META)) for name, shape in model.shapes.items())
        for _ in range(WARM_UP_STEPS + 1):
            recorder.operations.clear()
            output = engine.step([batch] * plan.accumulation, batch.num_targets, flags.lr, seed=0)
            assert not output.is_skipped
        operations = fused(recorder.operations)
        engine.close()
    return operations


@contextmanager
def bf16_autocast() -> Iterator[None]:
    """torch's autocast ignores meta tensors, so these stand in for it. Attention gets the kernel that a GPU picks."""
    linear: Any = F.linear
    layer_norm, aten = F.layer_norm, torch.ops.aten

    def attention(*inputs: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0, **options: Any) -> Tensor:
        query, key, value = (x.bfloat16() for x in inputs)
        if attn_mask is None:
            causal = options.get("is_causal", False)
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, causal)[0]
        bias = query.new_empty(attn_mask.shape).copy_(attn_mask)
        return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p)[0]

    with patch.multiple(
        F,
        linear=lambda *inputs: linear(*(x if x is None else x.bfloat16() for x in inputs)),
        layer_norm=lambda hidden, *rest: layer_norm(hidden.float(), *rest),
        scaled_dot_product_attention=attention,
    ):
        yield


def trainer_step(flags: Flags) -> list[Operation]:
    """Do what Hugging Face Trainer does with the stock class, bf16 autocast and fused AdamW."""
    recorder, model, batch = Recorder(truth=True), new_model(flags).train(), full_batch(flags)
    ids = torch.from_numpy(batch.ids).view(len(batch.lengths), -1)
    with as_on_a_gpu(recorder), bf16_autocast():
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            recorder.operations.clear()
            for _ in range(flags.gradient_accumulation_steps):
                loss = model(**{name: ids.to(META) for name in ("input_ids", "attention_mask", "labels")}).loss
                loss.backward()
                bool(loss.isnan()), bool(loss.isinf())  # its filter of the logged loss
            torch.nn.utils.clip_grad_norm_(model.parameters(), flags.max_grad_norm, foreach=True)
            optimizer.step()
            model.zero_grad()
    return recorder.operations


def counts(operations: list[Operation]) -> tuple[int, int]:
    """Return the launches and the syncs."""
    return sum(x.launches for x in operations), sum(x.is_sync for x in operations)


def print_kernels(row: str, operations: list[Operation], shown: int) -> None:
    seconds: Counter[str] = Counter()
    for operation in operations:
        seconds[operation.name] += device_seconds(operation, H100_DERATED)  # type: ignore[assignment]
    launches = {name: sum(x.launches for x in operations if x.name == name) for name in seconds}
    lines = [[name, f"{launches[name]:,}", f"{1e3 * time:.2f}"] for name, time in seconds.most_common(shown)]
    print_table([row, "launches", "derated ms"], lines)


def main(rows: tuple[str, ...] = ROWS, kernels: int = 0, **given: Any) -> None:
    """A row is `trainer` or a config of ZeRO 0 to 2, with `+compile` or not. `kernels` lists each row's slowest."""
    flags = read_request(FLAGS | given).flags()
    useful = flags.gradient_accumulation_steps * LanguageModel(new_model(flags)).flops(full_batch(flags))
    table = []
    for row in rows:
        name, _, option = row.partition("+")
        operations = trainer_step(flags) if name == "trainer" else our_step(flags, name, option == "compile")
        totals = sum(x.flops for x in operations) / 1e12, sum(x.moved for x in operations) / 1e9
        times = [step_seconds(operations, gpu) for gpu in (H100_PEAK, H100_DERATED)]
        estimates = [f"{1e3 * time:.1f} ({useful / time / H100_PEAK.matmul_flops:.0%})" for time in times]
        estimates = ["", ""] if "offload" in name else estimates  # the host's update is not modelled
        table.append([row, *(f"{x:,}" for x in counts(operations)), *(f"{x:.1f}" for x in totals), *estimates])
        if kernels:
            print_kernels(row, operations, kernels)
    print(f"One step of {flags.arch} with {flags.optimizer}, {useful / 1e12:.1f} model TFLOP; an estimate for an H100")
    print_table(["", "launches", "syncs", "TFLOP", "GB moved", "roofline ms (MFU)", "derated ms (MFU)"], table)


if __name__ == "__main__":
    fire.Fire(main)
