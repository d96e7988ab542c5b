"""A Llama-type decoder becomes an encoder by losing its causal mask, as in LLM2Vec (BehnamGhader et al., 2024).

Its weights load unchanged into the stock EuroBERT. Only the tokens that masking needs are new.
"""

import copy
from functools import cached_property
from typing import Any

import transformers
from tokenizers import AddedToken, processors

from pretrain.config.flags import Flags
from pretrain.errors import UsageError
from pretrain.model.architectures import token_settings
from pretrain.model.loading.pretrained import DECODER_TYPES, StoredModel

_SHARED_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "hidden_act", "max_position_embeddings", "initializer_range", "rms_norm_eps"),
    *("tie_word_embeddings", "rope_parameters", "attention_bias", "attention_dropout", "mlp_bias"),
)


def source_model(flags: Flags) -> StoredModel:
    """Open the model of --init_from."""
    return (DecoderAsEncoder if flags.bidirectional else StoredModel)(str(flags.init_from), "--init_from")


class DecoderAsEncoder(StoredModel):
    def __init__(self, name: str, label: str) -> None:
        super().__init__(name, label, any_kind=True)
        own = self.config
        if own.model_type not in DECODER_TYPES:
            remedy = "drop the flag" if self.is_language_model else "give one such as HuggingFaceTB/SmolLM2-135M"
            raise UsageError(
                f"--bidirectional takes a {' or '.join(DECODER_TYPES)} decoder, but {self.what} is a {own.model_type} "
                f"model; {remedy}"
            )
        values = {key: getattr(own, key) for key in _SHARED_KEYS if hasattr(own, key)}
        # Within its sliding window, a Mistral is a Llama.
        window = getattr(own, "sliding_window", None) or own.max_position_embeddings
        values["max_position_embeddings"] = min(window, own.max_position_embeddings)
        tokens = token_settings(self.tokenizer) | {"mask_token_id": self.tokenizer.mask_token_id}
        values |= tokens | {"vocab_size": max(own.vocab_size, tokens["vocab_size"])}
        self.config = transformers.EuroBertConfig(**values)

    @cached_property
    def tokenizer(self) -> Any:
        """Add a mask and a pad token, and frame texts and pairs, so that each token has one before it."""
        own = super().tokenizer
        start, end = own.bos_token or own.eos_token, own.eos_token
        if not (own.is_fast and end):
            raise UsageError(f"{self.what} needs a tokenizer.json and an eos_token for --bidirectional; add them")
        backend = copy.deepcopy(own.backend_tokenizer)
        ends = [(token, backend.token_to_id(token)) for token in dict.fromkeys((start, end))]
        backend.post_processor = processors.TemplateProcessing(
            single=[start, "$A", end], pair=[start, "$A", end, "$B", end], special_tokens=ends
        )
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token=start,
            eos_token=end,
            unk_token=own.unk_token,
            pad_token="<pad>" if own.pad_token in (None, start, end) else own.pad_token,
            mask_token=own.mask_token or AddedToken("<mask>", lstrip=True, special=True, normalized=False),
            model_input_names=["input_ids", "attention_mask"],
        )

    def _load(self, auto_class: str, **options: Any) -> tuple[Any, list[str]]:
        """A new pad token has no row until the embedding has grown."""
        config = copy.deepcopy(options.pop("config", self.config))
        pad_id, config.pad_token_id, config.vocab_size = config.pad_token_id, None, self._vocab_size
        model, missing = super()._load(auto_class, config=config, **options)
        model.config.pad_token_id = pad_id
        return model, missing
