"""Fast vocabulary transfer (FVT; Gee et al., 2022) starts a new token at the mean of the old pieces that spell it."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data.masking import require_mask_token
from pretrain.data.tokenization import Vocabulary, first_changed_token
from pretrain.errors import UsageError
from pretrain.model.adaptation.positions import position_tables
from pretrain.model.architectures import family_of, token_settings
from pretrain.model.loading.hf_models import is_causal, longest_input


def with_vocabulary(config: Any, old: Any, new: Any, what: str) -> Any:
    """Return the config of the model under the tokenizer `new` in place of `old`. `what` names it in a refusal."""
    changed, settings = copy.deepcopy(config), token_settings(new)
    if first_changed_token(old, new) is None:
        changed.vocab_size = max(config.vocab_size, settings["vocab_size"])
        return changed
    if not is_causal(config):
        require_mask_token(Vocabulary.of(new))
    others = {"cls_token_id": settings["bos_token_id"], "sep_token_id": settings["eos_token_id"]}
    others |= {"mask_token_id": new.mask_token_id, "unk_token_id": new.unk_token_id, "tokenizer_class": None}
    changed.update(
        settings | {name: value for name, value in others.items() if getattr(config, name, None) is not None}
    )
    if "token_type_ids" in new.model_input_names and getattr(config, "type_vocab_size", 0) == 1:
        changed.type_vocab_size = 2
    if family_of(config):
        changed.max_position_embeddings += longest_input(config) - longest_input(changed)
    elif changed.pad_token_id != config.pad_token_id and _counts_from_the_pad_id(config):
        raise UsageError(
            f"{what} counts its positions from its pad id, {config.pad_token_id}, but the tokenizer's is "
            f"{changed.pad_token_id}; choose one with the same (--new_tokenizer bpe and unigram have 1, wordpiece 0)"
        )
    return changed


def _counts_from_the_pad_id(config: Any) -> bool:
    return bool(position_tables(config)) and config.max_position_embeddings != longest_input(config)


def transferred(weight: Tensor, spellings: dict[int, list[int]], size: int) -> Tensor:
    """Give an embedding or an output bias `size` rows. An id without a spelling gets the mean of all the old rows."""
    table = weight.view(len(weight), -1)
    pieces = torch.tensor([piece for spelling in spellings.values() for piece in spelling], dtype=torch.int64)
    lengths = torch.tensor([len(spelling) for spelling in spellings.values()], dtype=torch.int64)
    rows = table.mean(0).repeat(size, 1)
    rows[list(spellings)] = F.embedding_bag(pieces, table, lengths.cumsum(0) - lengths, mode="mean")
    return rows.view(size, *weight.shape[1:])
