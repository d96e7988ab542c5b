"""These wrappers give the trainer's masking, data order and model to people with a training loop of their own."""

import secrets
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import RobertaForMaskedLM

from pretrain.batch import Batch
from pretrain.config import checks
from pretrain.config.batch import initial_plan
from pretrain.config.checks import check_heads
from pretrain.config.flags import DEFAULT_DATASET, DataFlags, Flags, ModelFlags
from pretrain.config.levels import read_request
from pretrain.config.spec import parse_values
from pretrain.data.masking import Masking, Objective
from pretrain.data.pipeline import load_data
from pretrain.data.rng import splitmix64
from pretrain.data.sampler import DataLoader, InfiniteIterator
from pretrain.data.sources import open_corpora, tokenizer_for
from pretrain.data.tokenization import BatchTokenizer, Vocabulary, shortened
from pretrain.errors import UsageError
from pretrain.model.architectures import USUAL_LENGTH, token_settings
from pretrain.model.architectures.roberta import ARCHITECTURE, roberta_config
from pretrain.model.heads.language_model import summed_loss
from pretrain.model.loading.hf_models import with_dropout
from pretrain.model.packing import PackedBatch, rounded

Pair = tuple[list[int], list[int]]

# Reading a vocabulary takes far longer than masking a text.
_PREPARED: "weakref.WeakKeyDictionary[Any, tuple[int, Vocabulary, BatchTokenizer]]" = weakref.WeakKeyDictionary()
_ROBERTA_TOKENS = {"vocab_size": 50265, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}


def masking_function(
    text: str,
    tokenizer: Any,
    mask_prob: float,
    random_replace_prob: float,
    unmask_replace_prob: float,
    max_length: int,
    *,
    seed: int | None = None,
) -> Pair:
    """Return masked ids and their labels, truncated to `max_length`. Unpredicted tokens have the pad id as label."""
    rates = {"mask_prob": mask_prob, "random_replace_prob": random_replace_prob}
    rates = parse_values(Flags, rates | {"unmask_replace_prob": unmask_replace_prob})
    checks.check_replace_probs(random_replace_prob, unmask_replace_prob)
    if tokenizer not in _PREPARED or _PREPARED[tokenizer][0] != len(tokenizer):
        _PREPARED[tokenizer] = (len(tokenizer), Vocabulary.of(tokenizer), BatchTokenizer(tokenizer))
    _, vocabulary, tokenize = _PREPARED[tokenizer]
    masking = Masking(vocabulary, **rates)
    template = masking.template(max_length)
    ids = tokenize([shortened(tokenizer, text, template.room)]).ids[: template.room]
    key = splitmix64(secrets.randbits(63) if seed is None else seed % 2**63)
    return _pairs(masking(template.around(ids, np.array([len(ids)]), key, None)), tokenizer.pad_token_id)[0]


def collate_function(batch: Sequence[Pair], pad_token_id: int) -> dict[str, Tensor]:
    """Pad pairs of ids and labels into `src_tokens`, `tgt_tokens` and `attention_mask`."""
    if not batch:
        raise UsageError("The batch is empty; give at least one pair of ids and labels")

    def padded(rows: list[list[int]], value: int) -> Tensor:
        return pad_sequence([torch.as_tensor(row, dtype=torch.int64) for row in rows], True, value)

    return {
        "src_tokens": padded([ids for ids, _ in batch], pad_token_id),
        "tgt_tokens": padded([labels for _, labels in batch], pad_token_id),
        "attention_mask": padded([[1] * len(ids) for ids, _ in batch], 0),
    }


def create_data_iterator(
    mask_prob: float,
    random_replace_prob: float,
    unmask_replace_prob: float,
    batch_size: int,
    max_seq_length: int = 512,
    tokenizer: Any = "roberta-base",
    *,
    dataset: Any = DEFAULT_DATASET,
    rank: int = 0,
    world_size: int = 1,
    **data_flags: Any,
) -> InfiniteIterator[dict[str, Tensor]]:
    """Return endless batches in training's order, masked afresh each epoch. Nothing is held out.

    `tokenizer` is a name, a folder or a loaded one. `data_flags` are training's, such as `seed` and `text_column`.
    """
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} is not one of the {world_size} that world_size allows; count them from 0")
    is_loaded = hasattr(tokenizer, "get_vocab")
    request = read_request(
        {
            "mask_prob": mask_prob,
            "random_replace_prob": random_replace_prob,
            "unmask_replace_prob": unmask_replace_prob,
            "batch_size": batch_size,
            "max_seq_length": max_seq_length,
            "tokenizer": None if is_loaded else tokenizer,
            "dataset": dataset,
            "validation_fraction": 0,
            **data_flags,
        }
    )
    flags = request.flags()
    checks.check_flags(flags)
    corpora = open_corpora(flags, flags.streaming)
    tokenizer = tokenizer if is_loaded else tokenizer_for(flags, corpora)
    data = load_data(flags.part(DataFlags), flags.seed, corpora, tokenizer, Masking)
    loader = data.loader(initial_plan(flags, request.given, world_size, flags.max_seq_length), rank)
    return InfiniteIterator(_Epoch(loader, data.objective, tokenizer.pad_token_id))


@dataclass(frozen=True)
class _Epoch:
    loader: DataLoader
    masking: Objective
    pad_id: int

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for step in self.loader:
            for sequences in step:
                yield collate_function(_pairs(self.masking(sequences), self.pad_id), self.pad_id)


def _pairs(batch: Batch, pad_id: int) -> list[Pair]:
    labels = np.full(len(batch.ids), pad_id)
    labels[batch.predicted] = batch.targets
    ids, labels_by_row = (np.split(x, np.cumsum(batch.lengths)[:-1]) for x in (batch.ids, labels))
    return [(row.tolist(), row_labels.tolist()) for row, row_labels in zip(ids, labels_by_row, strict=True)]


class RobertaMLMModel(RobertaForMaskedLM):
    """`AutoModelForMaskedLM` loads what its `save_pretrained` writes."""

    def forward(self, src_tokens: Tensor, attention_mask: Tensor, tgt_tokens: Tensor) -> Tensor:
        """Return the mean loss over the targets that aren't the pad id. Padding is dropped before the first layer."""
        is_real = attention_mask.bool().cpu().numpy()
        ids, labels = (x.cpu().numpy().astype(np.int64)[is_real] for x in (src_tokens, tgt_tokens))
        predicted, lengths = np.flatnonzero(labels != self.config.pad_token_id), is_real.sum(1)
        if not len(predicted):
            return torch.stack([weight.sum() for weight in self.parameters()]).sum() * 0
        packed = PackedBatch(rounded(Batch(ids, lengths[lengths > 0], predicted, labels[predicted])), self.device)
        return summed_loss(self, ARCHITECTURE, packed) / len(predicted)


def create_model(
    num_layers: int, num_heads: int, ff_dim: int, h_dim: int, dropout: float, *, tokenizer: Any = None
) -> RobertaMLMModel:
    """Return a new model for roberta-base's vocabulary, or for that of a loaded `tokenizer`."""
    sizes = parse_values(Flags, {"num_layers": num_layers, "num_heads": num_heads, "h_dim": h_dim, "ff_dim": ff_dim})
    check_heads(h_dim, num_heads)
    tokens = token_settings(tokenizer) if tokenizer else _ROBERTA_TOKENS
    config = roberta_config(ModelFlags(**sizes), USUAL_LENGTH, 1, tokens)
    return RobertaMLMModel(with_dropout(config, parse_values(Flags, {"dropout": dropout})["dropout"]))
