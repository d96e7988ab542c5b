"""RoBERTa (Liu et al., 2019) has BERT's layers, and positions that start after the pad id."""

from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor

from pretrain.config.flags import ModelFlags
from pretrain.model.architectures import token_settings
from pretrain.model.architectures.bert import Bert, sizes
from pretrain.model.packing import PackedBatch


class Roberta(Bert):
    model_types = ("roberta", "xlm-roberta", "camembert")

    def configure(self, flags: ModelFlags, length: int, tokenizer: Any) -> Any:
        # A BERT tokenizer marks the second text of a pair with type 1.
        types = 2 if "token_type_ids" in tokenizer.model_input_names else 1
        return roberta_config(flags, length, types, token_settings(tokenizer))

    def first_position(self, config: Any) -> int:
        return int(config.pad_token_id) + 1

    def transform(self, model: Any, hidden: Tensor) -> Tensor:
        return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))

    def sequence_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        return model.classifier(hidden[:, None])

    def choice_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        return model.classifier(model.dropout(model.roberta.pooler(hidden[:, None])))


def roberta_config(flags: ModelFlags, length: int, token_types: int, tokens: dict[str, Any]) -> Any:
    positions = length + tokens["pad_token_id"] + 1
    return transformers.RobertaConfig(
        **sizes(flags), **tokens, max_position_embeddings=positions, type_vocab_size=token_types, layer_norm_eps=1e-5
    )


ARCHITECTURE = Roberta()
