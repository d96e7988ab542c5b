"""This benchmark measures what a published model keeps under another vocabulary, length or size."""

import copy
from typing import Any

import fire
import torch

from benchmarks.measuring import print_table, trained
from pretrain.config.flags import ModelOverrides
from pretrain.config.levels import read_request
from pretrain.data.sources import open_corpora
from pretrain.data.tokenization import spellings
from pretrain.model.heads.language_model import LanguageModel
from pretrain.model.loading import hf_models
from pretrain.model.loading.pretrained import StoredModel
from pretrain.run.task_makers import PretrainingMaker
from pretrain.tasks.base.pretraining import summed_scores

SOURCE = "distilbert/distilroberta-base"
SMALL = {"num_layers": 4, "num_heads": 4, "h_dim": 256, "ff_dim": 1024, "new_tokenizer": "bpe", "vocab_size": 8192}


def at_step_0(**values: Any) -> tuple[Any, Any]:
    """Return the task of a run with these flags, and the model that it would start from."""
    request = read_request(values)
    task = PretrainingMaker(lambda: open_corpora(request.flags())).new(
        request.flags(), ModelOverrides.of(request.given)
    )
    return task, hf_models.filled_model(task.spec.config, dict(task.init_weights()))


@torch.no_grad()
def scored(name: str, task: Any, model: Any) -> list[str]:
    validation = task._data.validation
    loss, _, predicted = summed_scores(LanguageModel(model).eval(), validation.batches(2048))
    return [name, f"{validation.lengths.sum():,}", f"{loss / predicted:.3f}"]


def with_random_rows(model: Any, ids: list[int]) -> Any:
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    rows = model.get_input_embeddings().weight.data
    rows[ids] = model.config.initializer_range * torch.randn_like(rows[ids])
    model.get_output_embeddings().bias.data[ids] = 0
    return model


def vocabulary(text: str, model: str = SOURCE, size: int = 16384, documents: int = 30) -> None:
    """Score the model under a vocabulary of the text, and the same with random embeddings."""
    flags = {"init_from": model, "dataset": text, "max_validation_documents": documents}
    task, new = at_step_0(**flags, new_tokenizer="bpe", vocab_size=size)
    spelt = spellings(StoredModel(model).tokenizer, task.spec.tokenizer)
    everything = list(range(new.config.vocab_size))
    unknown = [id_ for id_ in everything if len(spelt.get(id_, ())) != 1]
    rows = [
        scored(f"--new_tokenizer bpe --vocab_size {size}", task, new),
        scored(f"the same, its {len(unknown):,} new embeddings random", task, with_random_rows(new, unknown)),
        scored("the same, all embeddings random", task, with_random_rows(new, everything)),
    ]
    print_table(["", "validation tokens", "loss at step 0"], rows)


def positions(text: str, length: int, model: str = SOURCE, documents: int = 20) -> None:
    """Score a text of short documents before and after the positions are extended to `length`."""
    flags = {"init_from": model, "dataset": text, "max_validation_documents": documents}
    longer = at_step_0(**flags, extend_positions=True, max_seq_length=length)
    rows = [scored("the source", longer[0], StoredModel(model).load(longer[0].auto_class)), scored("extended", *longer)]
    print_table([model, "validation tokens", "loss at step 0"], rows)


def shrink(text: str, model: str = SOURCE, arch: str = "roberta", **flags: Any) -> None:
    """Train the cut model and the same one from nothing. `flags` give the length, as --train_minutes does."""
    shared = {"dataset": text, "recipe": "fast", "max_seq_length": 128, **SMALL, **flags}
    table = []
    starts: dict[str, Any] = {"cut": {"init_from": model, "shrink": True}, "from nothing": {"arch": arch}}
    for name, own in starts.items():
        rows, _ = trained(**shared | own)
        table += [[name, str(row["step"]), f"{row['val_loss']:.3f}"] for row in rows if "val_loss" in row]
    print_table(["", "step", "validation loss"], table)


if __name__ == "__main__":
    fire.Fire({"vocabulary": vocabulary, "positions": positions, "shrink": shrink})
