"""The speed baselines are the two usual ways to pretrain the default model.

    python -m benchmarks.baselines classic TEXT_FILE    # DeepSpeed's tutorial script: padded batches, ZeRO-1 offload
    python -m benchmarks.baselines trainer TEXT_FILE    # Hugging Face Trainer at its fastest setting found
    python -m benchmarks.baselines peak                 # this machine's matmul rate, the physical limit

Both train 6 layers x 256 on batches of 8 lines with dropout 0.1 and 15% masking, in the fastest
precision that the machine has, or with BENCH_FP32=1 in fp32. The last line printed is JSON. Only real tokens count.
`--model_size`, `--batch_size` and `--tokenizer` change those. `trainer` needs the accelerate package.
"""

import functools
import json
import math
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import fire
import torch
import torch.nn.functional as F
import transformers

from pretrain.config.levels import read_request

WARM_UP_STEPS = 5
BATCH_SIZE = 8
TOKENIZER = "roberta-base"


def has_bf16() -> bool:
    if os.environ.get("BENCH_FP32"):
        return False
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = Path("/proc/cpuinfo").read_text().split()
    return "avx512_bf16" in flags or "amx_bf16" in flags


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def setup(text_file: str, model_size: str | None, tokenizer_name: str) -> tuple:
    shape = read_request({"model_size": model_size}).flags()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    lines = [x for x in Path(text_file).read_text("utf-8").split("\n") if x.strip()]
    config = transformers.RobertaConfig(
        vocab_size=len(tokenizer), hidden_size=shape.h_dim, num_hidden_layers=shape.num_layers,
        num_attention_heads=shape.num_heads, intermediate_size=shape.ff_dim,
        max_position_embeddings=514, type_vocab_size=1, layer_norm_eps=1e-5,
    )  # fmt: skip
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)
    encode = functools.partial(tokenizer, truncation=True, max_length=512)
    return encode, lines, transformers.RobertaForMaskedLM(config), collator


def report(name: str, tokens: list[int], times: list[float]) -> None:
    rate = sum(tokens[WARM_UP_STEPS:]) / (times[-1] - times[WARM_UP_STEPS - 1])
    gpu_gb = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else None
    print(json.dumps({"name": name, "bf16": has_bf16(), "tokens_per_second": round(rate, 1), "gpu_gb": gpu_gb}))


class MaskedIndexLoss(torch.nn.Module):
    def __init__(self, model: transformers.RobertaForMaskedLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, labels: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        chosen = labels != -100
        hidden = self.model.roberta(**inputs).last_hidden_state
        return F.cross_entropy(self.model.lm_head(hidden[chosen]), labels[chosen])


def classic(
    text_file: str,
    steps: int = 45,
    model_size: str | None = None,
    batch_size: int = BATCH_SIZE,
    tokenizer: str = TOKENIZER,
) -> None:
    import deepspeed

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    encode, lines, model, collator = setup(text_file, model_size, tokenizer)
    config = {
        "train_micro_batch_size_per_gpu": batch_size,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
        "bf16": {"enabled": has_bf16()},
        "zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}},
    }
    engine, *_ = deepspeed.initialize(model=MaskedIndexLoss(model), model_parameters=model.parameters(), config=config)
    tokens, times = [], []
    order = torch.cat([torch.randperm(len(lines)) for _ in range(math.ceil(steps * batch_size / len(lines)))])
    for rows in order.split(batch_size)[:steps]:
        batch = collator([encode(lines[i]) for i in rows])
        engine.backward(engine(**batch.to(engine.device)))
        engine.step()
        tokens.append(int(batch["attention_mask"].sum()))
        times.append(now())
    report("classic", tokens, times)


def trainer(
    text_file: str,
    steps: int = 55,
    model_size: str | None = None,
    batch_size: int = BATCH_SIZE,
    tokenizer: str = TOKENIZER,
) -> None:
    """Length grouping sorts 50 batches at a time, so time a multiple of 50 steps after the warm-up."""
    encode, lines, model, collator = setup(text_file, model_size, tokenizer)
    tokens: list[int] = []
    times: list[float] = []

    class Timed(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            tokens.append(int(inputs["attention_mask"].sum()))
            return super().training_step(model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(now())

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=batch_size, learning_rate=1e-4,
            bf16=has_bf16(), use_cpu=not torch.cuda.is_available(), optim="adamw_torch_fused",
            train_sampling_strategy="group_by_length", save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        rows = [encode(line) for line in lines]
        Timed(model, arguments, collator, rows, callbacks=[Clock()]).train()
    report("trainer", tokens, times)


def peak() -> None:
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 1024)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if has_bf16() else torch.float32)
    seconds = []
    for _ in range(50):
        began = now()
        matrix @ matrix
        seconds.append(now() - began)
    print(json.dumps({"name": "peak", "bf16": has_bf16(), "gflops": round(2 * size**3 / min(seconds) / 1e9, 1)}))


if __name__ == "__main__":
    fire.Fire({"classic": classic, "trainer": trainer, "peak": peak})
