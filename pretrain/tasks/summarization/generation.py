"""A summariser's config says which model it is and how its summaries are searched for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers

from pretrain.data.labelled.examples import Examples
from pretrain.errors import UsageError
from pretrain.model.heads import encoder_decoder
from pretrain.model.loading import hf_models

_SHORTEST_TEXT, _USUAL_SUMMARY = 8, 128
_TOKENS_PER_ROW = 64  # a search holds logits for each beam, so even short texts go only so many at once


def longest_summary(config: Any, decoder: str) -> int:
    """Count the positions that a summary can have. `config` is the encoder's."""
    if decoder == "new":
        return encoder_decoder.NEW_DECODER_POSITIONS
    return hf_models.longest_input(config) - _SHORTEST_TEXT * (decoder == "none")


def usual_summary_length(config: Any, decoder: str) -> int:
    """A prefix language model keeps at least half of its positions for the text."""
    most = hf_models.longest_input(config) // 2 if decoder == "none" else _USUAL_SUMMARY
    return min(_USUAL_SUMMARY, most, longest_summary(config, decoder))


def check_lengths(config: Any, inputs: Mapping[str, Any]) -> None:
    fewest, most = inputs["min_summary_length"], inputs["max_summary_length"]
    if most > (longest := longest_summary(config, inputs["decoder"])):
        raise UsageError(f"--max_summary_length {most} is beyond the model's positions; give {longest} or less")
    if fewest > most:
        raise UsageError(f"--min_summary_length {fewest} is above --max_summary_length {most}; change one of them")


def generation_config(inputs: Mapping[str, Any]) -> Any:
    # transformers refuses a length penalty without beams.
    penalty = {"length_penalty": inputs["length_penalty"]} if inputs["beam_size"] > 1 else {}
    return transformers.GenerationConfig(
        num_beams=inputs["beam_size"],
        **penalty,
        min_new_tokens=inputs["min_summary_length"],
        max_new_tokens=inputs["max_summary_length"],
        no_repeat_ngram_size=inputs["no_repeat_ngram_size"],
        decoder_start_token_id=inputs["start_token_id"],
        bos_token_id=inputs["start_token_id"],
        eos_token_id=inputs["end_token_id"],
        pad_token_id=inputs["pad_token_id"],
    )


def search_groups(examples: Examples, tokens: int) -> list[np.ndarray]:
    rows = tokens // _TOKENS_PER_ROW
    return [part for group in examples.groups(tokens) for part in np.array_split(group, -(-len(group) // rows))]


def decoded(tokenizer: Any, rows: list[list[int]]) -> list[str]:
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in rows]
