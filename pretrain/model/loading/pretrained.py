"""This is the one place that loads a stored model: a finished run, a Hugging Face folder or a hub name."""

import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger

from pretrain import hub
from pretrain.config.flags import Flags
from pretrain.config.paths import absolute, absolute_if_local
from pretrain.config.urls import is_url, without_credentials
from pretrain.data.tokenization import load_tokenizer
from pretrain.errors import UsageError
from pretrain.experiment.directory import RunDirectory, model_location
from pretrain.experiment.layout import INPUTS
from pretrain.model.architectures import USUAL_LENGTH, architecture_of
from pretrain.model.loading.causal_encoder import keep_causal_under_padding
from pretrain.model.loading.config_keys import IS_PACKED
from pretrain.model.loading.hf_models import is_causal, longest_input, quiet_transformers
from pretrain.model.loading.stock_check import differs_from_stock

DECODER_TYPES = ("llama", "mistral")  # which --bidirectional takes
_REMEDY = "give a hub name, a Hugging Face model folder or a finished run"


class StoredModel:
    def __init__(self, name: str, label: str = "The model", any_kind: bool = False) -> None:
        """Read the model's config. `label` is what messages call the model, such as the flag that named it.

        Without `any_kind`, it must be a language model that can be pretrained here.
        """
        name = without_credentials(name)
        self._name, self._label, self.what = name, label, f"{label} {name}"
        self.location = absolute_if_local(model_location(name, label))
        self.config = config = self._from_pretrained(transformers.AutoConfig.from_pretrained)
        self._vocab_size = getattr(config.get_text_config(), "vocab_size", 0)
        if not any_kind:
            self.require_language_model()

    @property
    def is_language_model(self) -> bool:
        config = self.config
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        return is_causal(config) or (is_masked and not getattr(config, "is_decoder", False))

    def require_language_model(self) -> None:
        if not self.is_language_model:
            remedy = "give a masked language model or a GPT-2"
            if self.config.model_type in DECODER_TYPES:
                remedy += ", or make an encoder of it with `pretrain train --init_from MODEL --bidirectional`"
            raise UsageError(f"{self.what} is a {self.config.model_type} model; {remedy}")

    @cached_property
    def tokenizer(self) -> Any:
        with quiet_transformers():
            return load_tokenizer(self.location, self._label)

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(getattr(self.config, INPUTS, None) or {})

    def checked(self) -> "StoredModel":
        """Refuse a model whose tokenizer has ids beyond its embedding."""
        if max(self.tokenizer.get_vocab().values()) >= self._vocab_size:
            raise UsageError(
                f"{self.what} has an embedding of {self._vocab_size:,} tokens, too few for its tokenizer; put the "
                "tokenizer that it was trained with beside it"
            )
        return self

    def max_length(self, asked: int | None) -> int:
        """Return the longest sequence to use: as asked, or as fine-tuned, or as many positions as it has learnt."""
        longest = longest_input(self.config)
        if asked and asked > longest:
            raise UsageError(
                f"--max_seq_length {asked} is beyond the positions of {self._name}; give {longest} or less"
            )
        usual, flags = min(USUAL_LENGTH, longest), self.run_flags
        # Adapting a model on short texts doesn't take away the positions that it had.
        learnt = max(flags.max_seq_length, usual if flags.init_from else 0) if flags else usual
        return asked or self.inputs.get("max_seq_length") or learnt

    @property
    def run_flags(self) -> Flags | None:
        """These are the flags that it was trained with, if it was named by its run."""
        run = RunDirectory(Path(self.location).parent if is_url(self._name) else Path(absolute(self._name)))
        return run.read_flags() if run.exists else None

    def load(self, auto_class: str) -> Any:
        """Load the model in fp32, with the head that it was saved with."""
        model, missing = self._load(auto_class)
        self._require([key for key in missing if model is not model.base_model or "pooler." not in key])
        self._choose_path(model)
        return model

    def settle_path(self, auto_class: str) -> None:
        """Make the config say, before a run is planned from it, whether the packed path gives the stock logits."""
        if architecture_of(self.config):
            self._choose_path(self._load(auto_class, ignore_mismatched_sizes=True)[0])

    def _choose_path(self, model: Any) -> None:
        if differs_from_stock(model):
            logger.info(f"{self.what} gives other logits unpadded, so its stock class runs it, on padded batches")
            for config in (self.config, model.config):
                setattr(config, IS_PACKED, False)

    def load_for_training(self, auto_class: str, config: Any) -> tuple[Any, bool]:
        """Load the weights into a model of `config`, and say whether its head is new. The embedding grows to fit."""
        stored = copy.deepcopy(config)
        stored.vocab_size = self._vocab_size
        model, missing = self._load(auto_class, config=stored, ignore_mismatched_sizes=True)
        self._require([x for x in missing if x.startswith(f"{model.base_model_prefix}.") and "pooler." not in x])
        if config.vocab_size > self._vocab_size:
            logger.info(f"The embedding grows from {self._vocab_size:,} to {config.vocab_size:,} tokens")
            model.resize_token_embeddings(config.vocab_size)
        return model, bool(missing)

    def _load(self, auto_class: str, **options: Any) -> tuple[Any, list[str]]:
        loader = getattr(transformers, auto_class).from_pretrained
        model, report = self._from_pretrained(partial(loader, dtype=torch.float32, output_loading_info=True, **options))
        if any("distance_embedding" in key for key in report["unexpected_keys"]):
            raise UsageError(
                f"{self.what} has relative position weights (position_embedding_type), which transformers 5 leaves "
                "out, so its results would be wrong; use it under transformers 4.57, or give another model"
            )
        keep_causal_under_padding(model)
        return model, sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})

    def _from_pretrained(self, loader: Any) -> Any:
        with quiet_transformers():
            return hub.load(self.location, loader, what=self.what, remedy=_REMEDY)

    def _require(self, missing: list[str]) -> None:
        if missing:
            raise UsageError(f"{self.what} lacks weights such as {missing[0]}; give a whole model")
