"""The peer is a strong baseline: a tuned Hugging Face Trainer that trains a stock ModernBERT for a fixed time."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import fire
import torch
import transformers

from benchmarks.baselines import has_bf16
from pretrain.config.flags import ModelFlags
from pretrain.config.levels import sizes
from pretrain.model.loading.hf_models import new_config

WARM_UP, DECAY = 0.06, 0.4


def main(
    text: str,
    output: str,
    minutes: float,
    lr: float,
    batch_size: int = 8,
    model_size: str | None = None,
    tokenizer_name: str = "roberta-base",
    cpu_time: bool = False,
) -> None:
    """Train, and write the model to `output`, so that `pretrain evaluate` scores it as it scores ours.

    With `cpu_time` the minutes are the process's own, so that one thread loses none to other work on the machine.
    """
    clock = time.process_time if cpu_time else time.perf_counter
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    lines = [line for line in Path(text).read_text("utf-8").split("\n") if line.strip()]
    rows = [{"input_ids": ids} for ids in tokenizer(lines, truncation=True, max_length=512)["input_ids"]]
    shape: dict[str, Any] = sizes(model_size, "modernbert")
    config = new_config(ModelFlags(arch="modernbert", dropout=0, **shape), tokenizer)
    config.sparse_prediction = True
    model = transformers.ModernBertForMaskedLM(config)
    seen: list[int] = []
    began: list[float] = []
    curve: list[tuple[float, float]] = []

    def progress() -> float:
        return (clock() - began[0]) / (60 * minutes) if began else 0.0

    class Counting(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            began.append(clock())
            seen.append(int(inputs["attention_mask"].sum()))
            return super().training_step(model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            control.should_training_stop = progress() >= 1
            control.should_log |= control.should_training_stop

        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
            if "loss" in logs:
                curve.append((60 * minutes * progress(), logs["loss"]))

    optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda _: max(0, min(progress() / WARM_UP, 1, (1 - progress()) / DECAY))
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=10**8,
            per_device_train_batch_size=batch_size,
            bf16=has_bf16(),
            use_cpu=not torch.cuda.is_available(),
            train_sampling_strategy="group_by_length",
            save_strategy="no",
            logging_steps=50,
            report_to="none",
            disable_tqdm=True,
        )
        Counting(model, arguments, collator, rows, callbacks=[Clock()], optimizers=(optimizer, schedule)).train()
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(json.dumps({"steps": len(seen), "tokens": sum(seen), "curve": curve}))


if __name__ == "__main__":
    fire.Fire(main)
