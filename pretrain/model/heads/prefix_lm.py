"""In a prefix language model (UniLM; Dong et al., 2019), a text sees all of itself and its continuation is causal.

The stock model runs with an attention function of ours, which makes that mask and keeps the search's key-value cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.modeling_outputs import CausalLMOutput

from pretrain.batch import Batch
from pretrain.model.heads.seq2seq import Seq2Seq, projecting_only
from pretrain.model.loading.hf_models import is_causal, longest_input
from pretrain.model.packing import PackedBatch, padded

# In these, attention alone mixes the tokens, and its function can be chosen.
MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "modernbert", "gpt2", "distilbert", "electra", "albert")
_ATTENTION = "pretrain_prefix_lm"


@dataclass(frozen=True)
class _PrefixAttention:
    """This describes one forward pass. A position of -1 marks padding."""

    query_positions: Tensor  # (rows, queries)
    key_positions: Tensor  # (rows, keys)
    prefix_lengths: Tensor  # (rows,)
    cache: Any = None
    layer_numbers: Iterator[int] = field(default_factory=count)

    def mask(self, window: int | None) -> Tensor:
        queries, keys = self.query_positions.clamp(min=0)[:, :, None], self.key_positions[:, None, :]
        allowed = (keys >= 0) & ((keys <= queries) | (keys < self.prefix_lengths[:, None, None]))
        return (allowed if window is None else allowed & ((keys - queries).abs() < window))[:, None]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    stock_mask: None,
    *,
    prefix_attention: _PrefixAttention,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    if prefix_attention.cache is not None:
        key, value = prefix_attention.cache.update(key, value, next(prefix_attention.layer_numbers))
    mask = prefix_attention.mask(sliding_window)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling).transpose(1, 2), None


class PrefixLM(Seq2Seq):
    def __init__(self, hf_model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__(hf_model, label_smoothing)
        config = hf_model.config
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        config._attn_implementation = _ATTENTION
        self._first_position = config.max_position_embeddings - longest_input(config)
        self._is_causal = is_causal(config)  # a GPT-2 goes on reading the text as it was pretrained to

    def flops(self, batch: Batch) -> float:
        config = self.hf_model.config
        return super().flops(batch) + 6 * config.vocab_size * config.hidden_size * batch.num_targets

    def _logits(self, packed: PackedBatch) -> Tensor:
        inputs, indices = padded(packed, self.hf_model.config)
        positions = _positions(inputs["attention_mask"])
        attention = _PrefixAttention(positions, positions, self._prefix_lengths(self._parts(packed)[0]))
        with projecting_only(self.hf_model, packed.to_device(indices[packed.batch.predicted])):
            return self._run(self.hf_model, inputs["input_ids"], attention).logits

    def _generate(self, texts: PackedBatch, search: Any, is_synced: bool) -> Tensor:
        """The texts go into the cache, so the search counts lengths and repeated n-grams in the summary alone."""
        inputs, cache = padded(texts, self.hf_model.config)[0], transformers.DynamicCache()
        positions, prefixes = _positions(inputs["attention_mask"]), self._prefix_lengths(texts)
        self._run(
            self.hf_model.base_model, inputs["input_ids"], _PrefixAttention(positions, positions, prefixes, cache)
        )
        cache.batch_repeat_interleave(search.num_beams)
        by_text = (positions, prefixes, texts.to_device(texts.lengths))
        positions, prefixes, lengths = (x.repeat_interleave(search.num_beams, 0) for x in by_text)

        def next_logits(last_ids: Tensor) -> Tensor:
            written = cache.get_seq_length() - positions.shape[1]
            own = lengths[:, None] + torch.arange(written + 1, device=texts.device)
            attention = _PrefixAttention(own[:, -1:], torch.cat([positions, own], 1), prefixes, cache)
            return self._run(self.hf_model, last_ids, attention).logits

        starts = torch.full((len(texts.lengths), 1), search.decoder_start_token_id, device=texts.device)
        searcher = _Searcher(self.hf_model, next_logits)
        return searcher.generate(starts, search, synced_gpus=is_synced, **{ALL_CACHE_NAMES[0]: cache})

    def _prefix_lengths(self, texts: PackedBatch) -> Tensor:
        return texts.to_device(texts.lengths * (not self._is_causal))

    def _run(self, model: Any, ids: Tensor, attention: _PrefixAttention) -> Any:
        positions = attention.query_positions.clamp(min=0) + self._first_position
        return model(input_ids=ids, position_ids=positions, use_cache=False, prefix_attention=attention)


def _positions(attention_mask: Tensor) -> Tensor:
    return attention_mask.cumsum(1) * attention_mask - 1


class _Searcher(transformers.PreTrainedModel, transformers.GenerationMixin):
    """transformers' `generate` takes this for a causal language model, and reorders its cache with the beams."""

    def __init__(self, hf_model: Any, next_logits: Callable[[Tensor], Tensor]) -> None:
        super().__init__(transformers.PreTrainedConfig(vocab_size=hf_model.config.vocab_size))
        self.hf_model, self._next_logits = hf_model, next_logits

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, cache: Any = None, past_key_values: Any = None, **unused: Any
    ) -> dict[str, Any]:
        """`generate` takes only arguments that are named here, and transformers 5.17 has its own name for the cache."""
        return {"input_ids": input_ids[:, -1:]}

    def forward(self, input_ids: Tensor, **unused: Any) -> Any:
        return CausalLMOutput(logits=self._next_logits(input_ids))
